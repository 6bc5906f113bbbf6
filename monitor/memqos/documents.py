"""The one reader of YAML and JSON that people write."""

import functools
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import msgspec
import yaml

from memqos.errors import MemqosError
from memqos.units import format_bytes, printable

MAX_BYTES = 64 << 20
MAX_DEPTH = 100
MAX_ALIASED_VALUES = 1_000_000

# Plain scalars as Kubernetes' YAML library resolves them. PyYAML's own rules differ: they take
# 9e-1 for text, 12:30 for a number and 2024-01-01 for a date.
_WORDS: dict[str, bool | None] = {
    spelling: value
    for value, words in ((True, "true yes on"), (False, "false no off"), (None, "null ~ "))
    for word in words.split(" ")
    for spelling in (word, word.title(), word.upper())
}
_NUMBER_STARTS = frozenset("+-.0123456789")
_INTEGER = re.compile(r"[-+]?(?:0[xX][0-9a-fA-F]+|0[oO][0-7]+|0[bB][01]+|(0[0-7]*)|[1-9][0-9]*)")
_FLOAT = re.compile(r"[-+]?(?:\.[0-9]+|[0-9]+(?:\.[0-9]*)?)(?:[eE][-+]?[0-9]{1,2})?")
_LONGEST_NUMBER = 64
_STARTS_AS_JSON = re.compile(r"\s*[\[{]")
_SPACE = re.compile(r"\s*")
_MERGE = object()
_NO_KEY = object()


def read_documents(path: str | Path) -> list[Any]:
    return load_documents(read_bytes(path), str(path))


def read_mapping(path: str | Path) -> dict[str, Any]:
    """The file's only document, which must be a mapping. An empty file gives {}."""
    documents = read_documents(path)
    if len(documents) > 1:
        raise MemqosError(
            f"{printable(str(path))} holds {len(documents)} documents.", "Keep only one in it."
        )
    document = documents[0] if documents else {}
    if not isinstance(document, dict):
        raise MemqosError(
            f"{printable(str(path))} does not hold a mapping.", "Write it as `key: value` lines."
        )
    return document


def read_bytes(path: str | Path) -> bytes:
    try:
        with Path(path).open("rb") as stream:
            return read_stream(stream)
    except OSError as error:
        raise MemqosError(
            f"Cannot read {printable(str(path))}: {error.strerror}.",
            "Check the path and its permissions.",
        ) from error


def read_stream(stream: BinaryIO) -> bytes:
    """Read just enough for `load_documents` to notice input that is too large."""
    return stream.read(MAX_BYTES + 1)


def load_documents(data: bytes, source: str) -> list[Any]:
    """Every document that is not empty. Mapping keys are always strings."""
    source = printable(source)
    if len(data) > MAX_BYTES:
        raise MemqosError(f"{source} is larger than {format_bytes(MAX_BYTES)}.", "Split it.")
    text = _decode(data, source)
    json_error = None
    if _STARTS_AS_JSON.match(text):
        try:
            return _load_json(text, source)
        except json.JSONDecodeError as error:
            json_error = error  # It may still be YAML in flow style.
    try:
        return _load_yaml(text, source)
    except yaml.MarkedYAMLError as error:
        if json_error and not text.lstrip().startswith("{{"):
            raise MemqosError(
                f"{source}, line {json_error.lineno}: this is not valid JSON: {json_error.msg}.",
                "Correct the syntax there.",
            ) from None
        raise _syntax_error(error, text, source) from None
    except yaml.reader.ReaderError as error:
        line = text.encode()[: error.position].count(b"\n") + 1
        raise MemqosError(
            f"{source}, line {line}: control characters are not allowed.",
            "Remove the character, or check that this is a text file.",
        ) from None


class Source:
    """A file's documents, and where in it each value stands."""

    def __init__(self, data: bytes, name: str) -> None:
        self.name = printable(name)
        self.documents = load_documents(data, name)
        self._data = data

    def place(self, document: int, path: Sequence[str | int]) -> str:
        """The file and line of a value, or of the nearest thing around it."""
        if document >= len(self._nodes):
            return f"{self.name}, document {document + 1}"
        node = self._nodes[document]
        for step in path:
            if isinstance(node, yaml.MappingNode):
                found = [value for key, value in node.value if key.value == step]
            else:
                found = node.value[step : step + 1] if isinstance(step, int) else []
            if not found:
                break
            node = found[-1]
        return f"{self.name}, line {node.start_mark.line + 1}"

    @functools.cached_property
    def _nodes(self) -> list[Any]:
        # A second parse, paid for only when there is something to point at.
        try:
            nodes = yaml.compose_all(_decode(self._data, self.name), yaml.CSafeLoader)
            return [node for node in nodes if not node.tag.endswith(":null")]
        except yaml.YAMLError:
            return []


def _decode(data: bytes, source: str) -> str:
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data[: error.start].count(b"\n") + 1
        raise MemqosError(
            f"{source}, line {line}: this is not {error.encoding.upper()} text.",
            "Save the file as UTF-8.",
        ) from None
    # Files joined with cat keep their byte order marks.
    return text.replace("\n\ufeff", "\n")


def _too_deep(place: str) -> MemqosError:
    return MemqosError(f"{place} is nested more than {MAX_DEPTH} levels deep.", "Flatten it.")


def _load_json(text: str, source: str) -> list[Any]:
    try:
        try:
            documents = [msgspec.json.decode(text)]
        except msgspec.DecodeError:
            documents = _load_json_stream(text)
    except RecursionError:
        raise _too_deep(source) from None
    level = documents
    for _ in range(MAX_DEPTH + 1):
        level = [
            child
            for parent in level
            if type(parent) in (dict, list)
            for child in (parent.values() if type(parent) is dict else parent)
        ]
    if level:
        raise _too_deep(source)
    return documents


def _load_json_stream(text: str) -> list[Any]:
    """One value after another, as jq prints them."""
    decoder = json.JSONDecoder(parse_int=_plain_scalar)
    documents = []
    position = 0
    while (space := _SPACE.match(text, position)) and space.end() < len(text):
        document, position = decoder.raw_decode(text, space.end())
        documents.append(document)
    # Half of a surrogate pair cannot be written anywhere. Kubernetes replaces it too.
    cleaned = json.dumps(documents, ensure_ascii=False).encode(errors="replace")
    return [document for document in json.loads(cleaned) if document is not None]


def _plain_scalar(text: str) -> Any:
    if text in _WORDS:
        return _WORDS[text]
    if text[0] in _NUMBER_STARTS and len(text) <= _LONGEST_NUMBER:
        digits = text.replace("_", "")
        if match := _INTEGER.fullmatch(digits):
            return int(digits, 8 if match[1] else 0)
        if _FLOAT.fullmatch(digits):
            return float(digits)
    return text


@dataclass(slots=True)
class _Collection:
    """A mapping or list that is still being read."""

    value: Any
    anchor: str | None = None
    key: Any = _NO_KEY
    size: int = 1
    height: int = 0

    def add(self, item: Any, event: Any) -> None:
        if type(self.value) is list:
            self.value.append(item)
        elif self.key is _NO_KEY:
            if isinstance(item, dict | list):
                raise _invalid("a key must be text", event)
            is_merge = item == "<<" and not getattr(event, "style", None)
            self.key = _MERGE if is_merge else item if type(item) is str else json.dumps(item)
        else:
            if self.key is not _MERGE:
                self.value[self.key] = item
            else:
                for merged in item if type(item) is list else [item]:
                    if type(merged) is not dict:
                        raise _invalid("only mappings can be merged with <<", event)
                    self.value = merged | self.value
            self.key = _NO_KEY


def _invalid(problem: str, event: Any) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=event.start_mark)


def _load_yaml(text: str, source: str) -> list[Any]:
    # Built from libyaml's events, because PyYAML's composer recurses on the C stack without a
    # limit, and cannot count what aliases expand to.
    stack = [_Collection([])]
    anchors: dict[str, tuple[Any, int, int]] = {}
    aliased = 0
    event: Any
    for event in yaml.parse(text, yaml.CSafeLoader):
        kind = type(event)
        if kind is yaml.ScalarEvent:
            is_text = event.tag.endswith(("!", ":str", ":binary")) if event.tag else event.style
            value = event.value if is_text else _plain_scalar(event.value)
            anchor, size, height = event.anchor, 1, 0
        elif kind is yaml.MappingStartEvent or kind is yaml.SequenceStartEvent:
            if len(stack) > MAX_DEPTH:
                raise _too_deep(f"{source}, line {event.start_mark.line + 1},")
            stack.append(_Collection({} if kind is yaml.MappingStartEvent else [], event.anchor))
            continue
        elif kind is yaml.MappingEndEvent or kind is yaml.SequenceEndEvent:
            done = stack.pop()
            value, anchor, size, height = done.value, done.anchor, done.size, done.height + 1
        elif kind is yaml.AliasEvent:
            if event.anchor not in anchors:
                raise _invalid("the alias refers to no complete anchor", event)
            anchor, (value, size, height) = None, anchors[event.anchor]
            aliased += size
            place = f"{source}, line {event.start_mark.line + 1}"
            if len(stack) + height > MAX_DEPTH + 1:
                raise _too_deep(f"{place},")
            if aliased > MAX_ALIASED_VALUES:
                raise MemqosError(
                    f"{place}: aliases expand to more than {MAX_ALIASED_VALUES:,} values.",
                    "Use fewer aliases.",
                )
        else:
            anchors.clear()
            continue
        if anchor:
            anchors[anchor] = (value, size, height)
        parent = stack[-1]
        parent.size += size
        if height > parent.height:
            parent.height = height
        parent.add(value, event)
    return [document for document in stack[0].value if document is not None]


def _syntax_error(error: yaml.MarkedYAMLError, text: str, source: str) -> MemqosError:
    # The line itself is never repeated: a kubeconfig holds secrets.
    number = error.problem_mark.line if error.problem_mark else 0
    if "nesting depth" in str(error.problem):  # Newer libyaml has a limit of its own.
        return _too_deep(f"{source}, line {number + 1},")
    line = "".join(text.split("\n", number + 1)[number : number + 1])
    remedy = "Correct the syntax there."
    if "{{" in line:
        remedy = "This looks like a template: render it first, for example with `helm template`."
    elif line.startswith("```"):
        remedy = "Remove the Markdown fence."
    elif "\xa0" in text:
        remedy = "The file has no-break spaces, as text copied from a page does. Replace them."
    elif "\t" in line:
        remedy = "Indent with spaces, not tabs."
    return MemqosError(
        f"{source}, line {number + 1}: this is not valid YAML: {error.problem}.", remedy
    )
