"""Typed access to a manifest's fields, with messages that say where a bad one is."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from memqos.documents import Source
from memqos.errors import MemqosError
from memqos.kube.pod import thousandths
from memqos.units import printable, quoted


@dataclass(frozen=True, slots=True)
class Field:
    """A value in a document. One that is absent or null has the value None."""

    value: Any
    source: Source
    document: int
    path: tuple[str | int, ...] = ()

    def __getitem__(self, key: str) -> "Field":
        return Field(self.mapping().get(key), self.source, self.document, (*self.path, key))

    def mapping(self) -> dict[str, Any]:
        return self._expect(dict, "a mapping") or {}

    def entries(self) -> Iterator["Field"]:
        for index, value in enumerate(self._expect(list, "a list") or ()):
            yield Field(value, self.source, self.document, (*self.path, index))

    def text(self) -> str:
        return self._expect(str, "text") or ""

    def integer(self, default: int) -> int:
        if type(self.value) is float and self.value.is_integer():
            return int(self.value)
        return default if self.value is None else int(self._expect(int, "a whole number"))

    def count(self, default: int) -> int:
        if (count := self.integer(default)) < 0:
            raise self.error(f"{count} is negative.", "Write 0 or more.")
        return count

    def thousandths(self) -> int:
        try:
            amount = thousandths(self.value)
        except MemqosError as error:
            raise self.error(error.problem, error.remedy) from None
        if amount < 0:
            raise self.error(f"{quoted(self.value)} is negative.", "Write 0 or more.")
        return amount

    def describe(self, sentence: str) -> str:
        place = self.source.place(self.document, self.path)
        steps = "".join(f"[{step}]" if type(step) is int else f".{step}" for step in self.path)
        return ": ".join(filter(None, (place, printable(steps.removeprefix(".")), sentence)))

    def error(self, problem: str, remedy: str) -> MemqosError:
        return MemqosError(self.describe(problem), remedy)

    def _expect(self, kind: type, name: str) -> Any:
        if self.value is None or type(self.value) is kind:
            return self.value
        remedy = "Check the indentation and the dashes."
        if not isinstance(self.value, dict | list):
            remedies = {str: "Put it in quotes.", int: "Write digits, without quotes."}
            remedy = remedies.get(kind, remedy)
        raise self.error(f"This must be {name}.", remedy)
