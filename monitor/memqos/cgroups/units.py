"""The memory settings that systemd holds for its units, and would write back over the files.

Setting any cgroup property of a unit, such as CPUWeight, makes systemd write memory.min, low, high,
max, swap.max and oom.group together from what it holds (cgroup_context_apply, v247 to v257).
"""

import mmap
import socket
from collections.abc import Iterable, Mapping, Sequence
from itertools import count
from typing import Any, NamedTuple, Self

from memqos.errors import MemqosError
from memqos.units import printable

PROPERTIES = {
    "memory.min": "MemoryMin",
    "memory.low": "MemoryLow",
    "memory.high": "MemoryHigh",
    "memory.max": "MemoryMax",
    "memory.swap.max": "MemorySwapMax",
}
_DEFAULTS = {"memory.min": "DefaultMemoryMin", "memory.low": "DefaultMemoryLow"}
_INFINITY = 2**64 - 1
_KERNEL_MAX_PAGES = (2**63 - 1) // mmap.PAGESIZE
_UNSET = dict.fromkeys(PROPERTIES, _INFINITY) | dict.fromkeys(_DEFAULTS, 0)
_SYSTEMD = "org.freedesktop.systemd1"
_ROOT_SLICE = "-.slice"
# The system bus lets a connection await 128 replies at most.
_WINDOW = 64
# PID 1 tries each pattern on each unit, so beyond this many it is cheaper to list whole types.
_MAX_PATTERNS = 32


class _Call(NamedTuple):
    path: str
    interface: str
    method: str
    signature: str | None = None
    body: tuple[Any, ...] = ()
    destination: str = _SYSTEMD


class _Refusal(NamedTuple):
    name: str
    message: str


class Systemd:
    """A connection for one thread. After a failure, the next call connects again."""

    def __init__(self, address: str, timeout: float) -> None:
        self._address = address
        self._timeout = timeout
        self._socket: socket.socket | None = None
        self._serials = count(1)
        self._parser: Any = None

    @classmethod
    def connect(cls, address: str = "SYSTEM", timeout: float = 5.0) -> Self | None:
        """None where there is no system bus, or no systemd on it."""
        systemd = cls(address, timeout)
        try:
            systemd._active([_ROOT_SLICE])
        except MemqosError:
            systemd.close()
            return None
        return systemd

    def close(self) -> None:
        if self._socket:
            self._socket.close()
        self._socket = None

    def memory_properties(self, units: Iterable[str]) -> dict[str, dict[str, int | str]]:
        """What each file would read after systemd wrote it. Units that are not active are left out.

        The bus shows an explicit MemoryMin=0 or MemoryLow=0 just as it shows none, so a zero is
        taken to inherit the nearest slice's default.
        """
        units = list(units)
        paths = self._active(units)
        active = [unit for unit in dict.fromkeys(units) if unit in paths]
        # One property at a time: GetAll has PID 1 read each unit's statistics from cgroupfs.
        wanted = [(unit, name) for unit in active for name in _wanted(unit)]
        held = self._get(wanted, paths)
        active = [unit for unit in active if held.get((unit, "ActiveState")) == "active"]

        slices = {unit: _slices_above(unit, held.get((unit, "Slice"))) for unit in active}
        above = sorted({name for names in slices.values() for name in names})
        paths |= self._active([name for name in above if name not in paths])
        wanted = [(unit, name) for unit in above if unit in paths for name in _DEFAULTS.values()]
        held |= self._get(wanted, paths)

        values = {}
        for unit in active:
            values[unit] = {file: held[unit, name] for file, name in PROPERTIES.items()}
            for file, name in _DEFAULTS.items():
                inherited = (held.get((parent, name)) for parent in slices[unit])
                values[unit][file] = values[unit][file] or next(filter(None, inherited), 0)
        # The cgroup v1 setting applies only to a unit that has none of the others.
        bare = [unit for unit in active if values[unit] == _UNSET]
        for (unit, _), limit in self._get([(unit, "MemoryLimit") for unit in bare], paths).items():
            values[unit]["memory.max"] = limit
        return {
            unit: {file: _as_read_back(value) for file, value in files.items()}
            | {"memory.oom.group": int(held.get((unit, "OOMPolicy")) == "kill")}
            for unit, files in values.items()
        }

    def set_runtime_properties(self, unit: str, values: Mapping[str, int | str]) -> None:
        """Set until reboot. systemd then also rewrites the memory files that are not given here."""
        if others := sorted(values.keys() - PROPERTIES.keys()):
            raise MemqosError(
                f"systemd cannot change {', '.join(others)} of a running unit.",
                "Write the file itself, or recreate the pod.",
            )
        if unit not in self._active([unit]):
            raise MemqosError(f"systemd has no active unit {printable(unit)}.")
        settings = [
            (PROPERTIES[file], ("t", _INFINITY if value == "max" else int(value)))
            for file, value in values.items()
        ]
        self._manager("SetUnitProperties", "sba(sv)", unit, True, settings)

    def _active(self, units: Sequence[str]) -> dict[str, str]:
        """Object paths. Asking for a unit by name or by path would load it; patterns do not."""
        if not units:
            return {}
        patterns = set(units)
        if len(patterns) > _MAX_PATTERNS:
            patterns = {"*." + unit.rpartition(".")[2] for unit in units}
        (rows,) = self._manager("ListUnitsByPatterns", "asas", ["active"], sorted(patterns))
        return {row[0]: row[6] for row in rows}

    def _get(
        self, wanted: Sequence[tuple[str, str]], paths: Mapping[str, str]
    ) -> dict[tuple[str, str], Any]:
        """Properties by unit and name, less those that this systemd does not have."""
        held = {}
        for start in range(0, len(wanted), _WINDOW):
            batch = wanted[start : start + _WINDOW]
            replies = self._exchange([_getter(paths[unit], unit, name) for unit, name in batch])
            for key, reply in zip(batch, replies, strict=True):
                if not isinstance(reply, _Refusal):
                    held[key] = reply[0][1]
                elif key[1] in PROPERTIES.values() or not reply.name.endswith(".UnknownProperty"):
                    raise _refused(reply)
        return held

    def _manager(self, method: str, signature: str, *body: Any) -> Any:
        call = _Call("/org/freedesktop/systemd1", f"{_SYSTEMD}.Manager", method, signature, body)
        (reply,) = self._exchange([call])
        if isinstance(reply, _Refusal):
            raise _refused(reply)
        return reply

    def _exchange(self, calls: Sequence[_Call]) -> list[Any]:
        """Send every call before waiting for any reply."""
        import jeepney

        try:
            peer = self._socket or self._open()
            replies: dict[int, Any] = {next(self._serials): None for _ in calls}
            data = b""
            for serial, call in zip(replies, calls, strict=True):
                target = jeepney.DBusAddress(call.path, call.destination, call.interface)
                message = jeepney.new_method_call(target, call.method, call.signature, call.body)
                message.header.flags |= jeepney.MessageFlag.no_auto_start
                data += message.serialise(serial=serial)
            peer.sendall(data)
            while None in replies.values():
                if not (data := peer.recv(65536)):
                    raise ConnectionResetError("the bus closed the connection")
                for message in self._parser.feed(data):
                    fields = message.header.fields
                    if (serial := fields.get(jeepney.HeaderFields.reply_serial)) in replies:
                        error = fields.get(jeepney.HeaderFields.error_name)
                        replies[serial] = (
                            _Refusal(error, "".join(message.body[:1])) if error else message.body
                        )
            return list(replies.values())
        except (OSError, RuntimeError, ValueError) as error:
            self.close()
            raise MemqosError(
                f"Cannot talk to systemd over D-Bus: {error}.",
                "Check that dbus is running; in a container, mount /run/dbus/system_bus_socket.",
            ) from error

    def _open(self) -> socket.socket:
        # Not open_dbus_connection, whose Hello has no timeout.
        from jeepney import Parser
        from jeepney.bus import get_bus
        from jeepney.io.blocking import prep_socket

        peer: socket.socket = prep_socket(get_bus(self._address), timeout=self._timeout)
        peer.settimeout(self._timeout)
        self._socket, self._parser = peer, Parser()
        bus = "org.freedesktop.DBus"
        self._exchange([_Call("/org/freedesktop/DBus", bus, "Hello", destination=bus)])
        return peer


def _wanted(unit: str) -> tuple[str, ...]:
    # Scopes have OOMPolicy from v253 and late v252; without it systemd writes 0. The state comes
    # last, because a unit that has gone in the meantime answers with defaults.
    own = () if unit.endswith(".slice") else ("Slice", "OOMPolicy")
    return (*PROPERTIES.values(), *own, "ActiveState")


def _getter(path: str, unit: str, name: str) -> _Call:
    owner = "Unit" if name == "ActiveState" else unit.rpartition(".")[2].title()
    return _Call(
        path, "org.freedesktop.DBus.Properties", "Get", "ss", (f"{_SYSTEMD}.{owner}", name)
    )


def _slices_above(unit: str, own_slice: str | None) -> list[str]:
    """Nearest first. A slice's name spells out its ancestors."""
    if own_slice == _ROOT_SLICE or unit == _ROOT_SLICE:
        return [_ROOT_SLICE]
    parts = (own_slice or unit).removesuffix(".slice").split("-")
    ends = range(len(parts) - (0 if own_slice else 1), 0, -1)
    return [*("-".join(parts[:end]) + ".slice" for end in ends), _ROOT_SLICE]


def _as_read_back(value: int) -> int | str:
    pages = value // mmap.PAGESIZE
    return "max" if pages >= _KERNEL_MAX_PAGES else pages * mmap.PAGESIZE


def _refused(refusal: _Refusal) -> MemqosError:
    denied = refusal.name.endswith(("AccessDenied", "InteractiveAuthorizationRequired"))
    return MemqosError(
        f"systemd refused: {printable(refusal.message or refusal.name).rstrip('.')}.",
        "Run memqos as root." if denied else "See `journalctl _PID=1` for the cause.",
    )
