import re
from pathlib import Path

import pytest

from memqos.config import Config, TierRule, load_config
from memqos.errors import MemqosError


def load(tmp_path, content):
    path = tmp_path / "config.yaml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_config(path)


def test_defaults_write_nothing_and_stay_on_loopback(tmp_path):
    config = load(tmp_path, "# nothing yet\ntls:\n")
    assert config == Config()
    assert (config.mode, config.pod_events, config.listen) == ("observe", False, "127.0.0.1:22570")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_as_windows_saves_it(tmp_path, encoding):
    text = "mode: enforce  # größer\r\ntiers:\r\n- {namespace: db, tier: hard}\r\n"
    assert load(tmp_path, text.encode(encoding)) == Config(
        "enforce", tiers=(TierRule("db", "hard"),)
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("mdoe: enforce", 'unknown key "mdoe". Did you mean mode? The keys are: mode, reservation'),
        ("mode: enforcing", 'mode cannot be "enforcing". It must be one of observe, enforce.'),
        ("listen: 22570", "listen cannot be 22570. It must be ADDRESS:PORT"),
        ("listen: localhost:70000", "It must be ADDRESS:PORT"),
        ("pod_events: maybe", "It must be true or false."),
        ("kubelet_version: 1.30", 'It must be a version in quotes, such as "1.34".'),
        ("pods_file: pods.json", "It must be an absolute path."),
        ("relieve_throttling_after_seconds: 5m", "It must be whole seconds"),
        ("tls: {certificate: /c}", "tls lacks the key key. It must be an absolute path."),
        ("tls: {certificate: /c, key: /k, ca: /x}", 'unknown key "ca" in tls.'),
        ("tiers: [{namespace: a, tier: gold}]", "tiers[0].tier cannot be"),
        ("tiers: [{namespace: a, tier: hard, labels: {a: 1}}]", "a mapping of text to text"),
        ("tiers: [{nmespace: a}]", 'unknown key "nmespace" in tiers[0]. Did you mean namespace?'),
        ("tls: {certificate: /c, key: /k, client_ca: }", "tls.client_ca cannot be"),
        ("tiers: hard", "It must be a list, each item a mapping with namespace, tier, labels."),
    ],
)
def test_a_mistake_names_the_file_the_key_and_what_is_allowed(tmp_path, text, message):
    with pytest.raises(MemqosError, match=re.escape(message)) as caught:
        load(tmp_path, text)
    assert str(caught.value).startswith(f"{tmp_path}/config.yaml: ")


def test_a_file_that_was_asked_for_must_exist(tmp_path):
    with pytest.raises(MemqosError, match="Cannot read"):
        load_config(tmp_path / "absent.yaml")


def test_the_manual_lists_every_key():
    page = (Path(__file__).parents[1] / "docs/configuration.md").read_text()
    assert re.findall(r"^\| `(\w+)` \|", page, re.MULTILINE) == list(Config.__struct_fields__)
