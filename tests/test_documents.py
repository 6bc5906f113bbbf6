import pytest

from memqos.documents import MAX_BYTES, MAX_DEPTH, Source, load_documents, read_mapping
from memqos.errors import MemqosError


def load(text):
    return load_documents(text.encode(), "f.yaml")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("text", ["# 商店\na:\n  - é\n", '{\n\t"a": [\n\t\t"é"\n\t]\n}\n'])
def test_files_as_editors_save_them(text, newline, encoding):
    assert load_documents(text.replace("\n", newline).encode(encoding), "f") == [{"a": ["é"]}]


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("129e6", 129e6),
        ("1E3", 1000.0),
        ("9e-1", 0.9),
        ("1E", "1E"),
        ("010", 8),
        ("0x10", 16),
        ("1_000", 1000),
        ("12:30", "12:30"),
        ("2024-01-01T00:00:00Z", "2024-01-01T00:00:00Z"),
        ("=", "="),
        ("on", True),
        ("None", "None"),
        ("~", None),
        ("'5'", "5"),
        ("!!str 5", "5"),
        ("9" * 5000, "9" * 5000),
    ],
    ids=lambda each: str(each)[:20],
)
def test_scalars_mean_what_they_mean_to_kubernetes(text, value):
    (document,) = load(f"a: {text}")
    assert (document["a"], type(document["a"])) == (value, type(value))


def test_streams():
    assert load("---\n---\na: 1\n---\n# nothing\n\ufeff---\n80: x") == [{"a": 1}, {"80": "x"}]
    assert load('{"a": 1}\n{"a": 2}') == [{"a": 1}, {"a": 2}]
    assert load("{a: 1}\n---\n{a: 2}") == [{"a": 1}, {"a": 2}]


def test_merge_keys_leave_their_source_alone():
    text = "a: &a {p: 1, q: 1}\nb: {q: 2, <<: [*a, {p: 3, r: 3}]}\nc: {<<: *a, p: 4}"
    assert load(text) == [
        {"a": {"p": 1, "q": 1}, "b": {"p": 1, "q": 2, "r": 3}, "c": {"p": 4, "q": 1}}
    ]


BOMB = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60))
CHAIN = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(200))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"a:\n\tb: 1", "line 2.*not tabs"),
        (b"a: 1\nb: {{ .Values.b }}", "line 2.*helm template"),
        (b'{\n"a": 1\n"b": 2}', "line 3: this is not valid JSON"),
        (b"a: 1\n# caf\xe9\n", "line 2.*UTF-8"),
        (b"a: 1\nb: \x01", "line 2: control"),
        (b"```yaml\na: 1\n```", "line 1.*Markdown fence"),
        ("a: 1\nb:\xa02\nc: 3".encode(), "no-break spaces"),
        (b"a: &a [*a]", "no complete anchor"),
        (b"[" * 200_000, "nested"),
        (b"[" * (MAX_DEPTH + 2) + b"]" * (MAX_DEPTH + 2), "nested"),
        (b"a: " + b"[" * 200_000, "nested"),
        (b"- " * 200_000, "nested"),
        (CHAIN.encode(), "nested"),
        (BOMB.encode(), "aliases expand"),
    ],
    ids=range(14),
)
def test_bad_input_names_the_cause(data, message):
    with pytest.raises(MemqosError, match=f"f.yaml.*{message}"):
        load_documents(data, "f.yaml")


def test_a_syntax_error_does_not_repeat_secrets():
    with pytest.raises(MemqosError) as raised:
        load("token: hunter2: x")
    assert "hunter2" not in str(raised.value)


def test_read_mapping(tmp_path):
    path = tmp_path / "config.yaml"
    with pytest.raises(MemqosError, match="No such file"):
        read_mapping(path)
    path.write_text("# nothing\n")
    assert read_mapping(path) == {}
    for text, message in (("- a", "mapping"), ("a: 1\n---\nb: 2", "2 documents")):
        path.write_text(text)
        with pytest.raises(MemqosError, match=message):
            read_mapping(path)
    with path.open("wb") as stream:
        stream.truncate(MAX_BYTES + 1)
    with pytest.raises(MemqosError, match="larger than 64 MiB"):
        read_mapping(path)


def test_a_value_is_placed_past_empty_documents():
    source = Source(b"---\n---\na: 1\n---\nb:\n- x\n- c: 2\n", "f")
    assert source.place(1, ("b", 1, "c")) == "f, line 7"
    assert source.place(1, ("b", 0, "absent")) == "f, line 6"
