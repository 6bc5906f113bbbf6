import json
import math
from fractions import Fraction
from pathlib import Path

import pytest
from hypothesis import given, seed
from hypothesis import strategies as st

from memqos.errors import MemqosError
from memqos.kube.quantity import LARGEST, parse_bytes, parse_quantity

VECTORS = json.loads((Path(__file__).parents[1] / "data/kubelet-vectors.json").read_text())


@pytest.mark.parametrize("case", VECTORS["quantities"], ids=lambda case: case["text"])
def test_vector(case):
    if case.get("invalid"):
        with pytest.raises(MemqosError):
            parse_bytes(case["text"])
    else:
        assert parse_bytes(case["text"]) == case["bytes"]


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        ("1K", "1Ki .* or 1k "),
        ("1GB", "1Gi .* or 1G "),
        ("512mib", "Write 512Mi\\."),
        ("1\u00a0Gi", "Write 1Gi\\."),
        ("\uff11Gi", "Write 1Gi\\."),
        ("100B", "Write 100\\."),
        ("1,5Gi", "as a dot"),
        ("-1Gi", "negative"),
    ],
)
def test_the_right_spelling_is_suggested(text, advice):
    with pytest.raises(MemqosError, match=advice):
        parse_bytes(text)


@pytest.mark.parametrize("value", [True, None, [], math.inf, math.nan, "1e999999999", "9" * 9999])
def test_other_things_are_refused(value):
    with pytest.raises(MemqosError):
        parse_quantity(value)


def test_numbers_from_yaml():
    assert parse_quantity(0.1) == Fraction(1, 10)
    assert parse_bytes(129e6) == 129_000_000


@seed(1)
@given(st.integers(0, 10**15))
def test_spellings_of_one_amount_agree(number):
    assert parse_bytes(f"{number}Ki") == parse_bytes(number * 1024)
    assert parse_bytes(f"{number}k") == parse_bytes(f"{number}e3") == number * 1000
    assert parse_bytes(f"{number}m") == (number + 999) // 1000


@seed(1)
@given(st.text("0123456789.+-eEKkMmGiB ", max_size=8))
def test_any_text_is_in_range_or_refused(text):
    try:
        amount = parse_bytes(text)
    except MemqosError:
        return
    assert 0 <= amount <= LARGEST
