"""Questions about the running kernel's types and functions, answered from its BTF."""

import ctypes
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from memqos.errors import MemqosError
from memqos.kernel import KERNEL_BTF
from memqos.tracing.libbpf import library

_POINTER, _ARRAY, _STRUCT, _UNION, _ENUM, _FUNCTION = 2, 3, 4, 5, 6, 12


class Member(NamedTuple):
    bit_offset: int
    type_id: int

    @property
    def offset(self) -> int:
        return self.bit_offset // 8


class Btf:
    def __init__(self, path: Path = KERNEL_BTF) -> None:
        if not path.exists():
            raise MemqosError(
                f"This kernel has no BTF ({path} is missing), so BPF cannot trace it.",
                "Boot a kernel built with CONFIG_DEBUG_INFO_BTF=y, as distribution kernels are.",
            )
        self._libbpf = library()
        self._handle = self._libbpf.btf__parse(bytes(path), None)
        if not self._handle:
            raise MemqosError(f"libbpf cannot read the BTF in {path}.", "Upgrade libbpf.")

    def function_id(self, name: str) -> int | None:
        return self._find(name, _FUNCTION)

    def parameters(self, function: str) -> tuple[str, ...] | None:
        """Their names. None for a function that has been inlined or renamed by the compiler."""
        function_id = self.function_id(function)
        if function_id is None:
            return None
        prototype = self._raw_words(function_id, 3)[2]
        return tuple(self._name(label) for label, _ in self._entries(prototype, 2))

    def members(self, struct: str) -> dict[str, Member]:
        """By name, including those inside anonymous members. Empty if there is no such struct."""
        type_id = self._find(struct, _STRUCT)
        return dict(self._members(type_id, 0)) if type_id else {}

    def enum(self, name: str) -> dict[str, int]:
        type_id = self._find(name, _ENUM)
        if not type_id:
            return {}
        return {self._name(label): value for label, value in self._entries(type_id, 2)}

    def size(self, type_id: int) -> int:
        return int(self._libbpf.btf__resolve_size(self._handle, type_id))

    def struct_size(self, struct: str) -> int:
        return self.size(self._find(struct, _STRUCT) or 0)

    def is_pointer(self, member: Member) -> bool:
        return self._kind(member.type_id) == _POINTER

    def is_array(self, member: Member) -> bool:
        return self._kind(member.type_id) == _ARRAY

    def _find(self, name: str, kind: int) -> int | None:
        type_id: int = self._libbpf.btf__find_by_name_kind(self._handle, name.encode(), kind)
        return type_id if type_id > 0 else None

    def _name(self, offset: int) -> str:
        return str(self._libbpf.btf__name_by_offset(self._handle, offset).decode())

    def _words(self, type_id: int, count: int) -> list[int]:
        """Of the type behind any typedef or qualifier."""
        return self._raw_words(self._libbpf.btf__resolve_type(self._handle, type_id), count)

    def _raw_words(self, type_id: int, count: int) -> list[int]:
        address = self._libbpf.btf__type_by_id(self._handle, type_id)
        return list((ctypes.c_uint32 * count).from_address(address))

    def _kind(self, type_id: int) -> int:
        return self._words(type_id, 2)[1] >> 24 & 0x1F

    def _entries(self, type_id: int, width: int) -> list[list[int]]:
        """The records that follow a type's three-word header."""
        count = self._words(type_id, 2)[1] & 0xFFFF
        words = self._words(type_id, 3 + count * width)
        return [words[start : start + width] for start in range(3, len(words), width)]

    def _members(self, type_id: int, base: int) -> Iterator[tuple[str, Member]]:
        for label, member_type, placement in self._entries(type_id, 3):
            bit_offset = base + (placement & 0xFFFFFF)  # the top byte is a bit field's width
            if name := self._name(label):
                yield name, Member(bit_offset, member_type)
            elif self._kind(member_type) in (_STRUCT, _UNION):
                yield from self._members(member_type, bit_offset)
