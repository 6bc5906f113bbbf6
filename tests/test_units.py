import pytest

from memqos.units import format_bytes, format_duration, printable, quoted


@pytest.mark.parametrize(
    ("count", "text"),
    [
        (0, "0 B"),
        (1023, "1023 B"),
        (1536 << 10, "1.5 MiB"),
        ((1 << 30) - 1, "1 GiB"),
        (-2048, "-2 KiB"),
        (2**63, "8 EiB"),
    ],
)
def test_bytes(count, text):
    assert format_bytes(count) == text


@pytest.mark.parametrize(
    ("seconds", "text"),
    [
        (0, "0 s"),
        (0.25, "250 ms"),
        (1.5, "1.5 s"),
        (59.7, "1 min"),
        (3900, "1 h 5 min"),
        (86405, "1 d"),
    ],
)
def test_durations(seconds, text):
    assert format_duration(seconds) == text


def test_what_a_terminal_would_act_on_is_spelled_out():
    assert printable("a\x1b[31m\n\u202e\ud800\x9b") == r"a\x1b[31m\n\u202e\ud800\x9b"
    assert printable("café 商店 [red]") == "café 商店 [red]"


def test_quoted_values_are_short():
    assert quoted("x" * 1000) == '"' + "x" * 57 + '..."'
