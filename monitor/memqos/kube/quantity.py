"""Kubernetes quantities, by the grammar of k8s.io/apimachinery pkg/api/resource."""

import functools
import math
import re
import unicodedata
from fractions import Fraction

from memqos.errors import MemqosError
from memqos.units import quoted

LARGEST = 2**63 - 1

_SUFFIXES = {
    **{f"{letter}i": Fraction(1024) ** power for power, letter in enumerate("KMGTPE", 1)},
    **{
        letter: Fraction(1000) ** power
        for power, letter in enumerate(["n", "u", "m", "", *"kMGTPE"], -3)
    },
}
_NUMBER = r"([-+]?(?:[0-9]{1,64}(?:\.[0-9]{0,64})?|\.[0-9]{1,64}))"
_QUANTITY = re.compile(_NUMBER + r"(?:[eE]([-+]?[0-9]{1,3})|([KMGTPE]i|[numkMGTPE]?))")
_NEAR_MISS = re.compile(_NUMBER + r"\s*(?:([kmgtpe])(i?))?b?", re.IGNORECASE | re.ASCII)
_NANO = 10**9


def parse_quantity(value: object) -> Fraction:
    """The exact value of a string or a number, as the API server holds it."""
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise _invalid(value)
    return _parse(str(value))


def parse_bytes(value: object) -> int:
    """Whole bytes, rounded up. A negative amount is refused."""
    amount = parse_quantity(value)
    if amount < 0:
        raise MemqosError(f"The amount {quoted(value)} is negative.", "Write 0 or more.")
    return math.ceil(amount)


@functools.lru_cache(maxsize=512)
def _parse(text: str) -> Fraction:
    match = _QUANTITY.fullmatch(text.strip())
    if not match:
        raise _invalid(text)
    number, exponent, suffix = match.groups()
    exact = Fraction(number) * (Fraction(10) ** int(exponent) if exponent else _SUFFIXES[suffix])
    size = min(Fraction(math.ceil(abs(exact) * _NANO), _NANO), Fraction(LARGEST))
    return -size if exact < 0 else size


def _invalid(value: object) -> MemqosError:
    remedy = "Write a number with an optional suffix, such as 512Mi, 1.5Gi or 500M."
    text = unicodedata.normalize("NFKC", str(value)[:200]).strip()
    if match := _NEAR_MISS.fullmatch(text):
        number, letter, binary = match.groups()
        if not letter:
            remedy = f"Write {number}."
        elif binary:
            remedy = f"Write {number}{letter.upper()}i."
        else:
            decimal = letter.upper().replace("K", "k")
            remedy = (
                f"Write {number}{letter.upper()}i (powers of 1024) "
                f"or {number}{decimal} (powers of 1000)."
            )
    elif "," in text:
        remedy = "Write a decimal point as a dot, and no separator between thousands."
    return MemqosError(f"{quoted(value)} is not a Kubernetes quantity.", remedy)
