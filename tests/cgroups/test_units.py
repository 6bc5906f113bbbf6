import mmap
import socket
import threading
from fnmatch import fnmatchcase

import pytest
from jeepney import HeaderFields, Parser, new_error, new_method_return

from memqos.cgroups.units import Systemd
from memqos.errors import MemqosError

PAGE = mmap.PAGESIZE
INFINITY = 2**64 - 1
UNSET = {
    **dict.fromkeys(["MemoryMin", "MemoryLow", "DefaultMemoryMin", "DefaultMemoryLow"], 0),
    **dict.fromkeys(["MemoryHigh", "MemoryMax", "MemorySwapMax"], INFINITY),
    "ActiveState": "active",
}


class FakeBus:
    """A bus and a systemd in one, on a socket of the test's own."""

    def __init__(self, listener):
        self.units = {"-.slice": {}}
        self.sets = []
        self.hang_up = False
        self.listener = listener

    def serve(self):
        while True:
            try:
                peer, _ = self.listener.accept()
            except OSError:
                return
            with peer, peer.makefile("rb") as stream:
                stream.readline()
                peer.sendall(b"OK " + b"0" * 32 + b"\r\n")
                stream.readline()
                parser = Parser()
                while (data := stream.read1()) and not self.hang_up:
                    for call in reversed(parser.feed(data)):
                        peer.sendall(self.answer(call).serialise(serial=1))

    def answer(self, call):
        method = call.header.fields[HeaderFields.member]
        if method == "ListUnitsByPatterns":
            rows = [
                (name, "", "loaded", "active", "", "", f"/unit/{index}", 0, "", "/")
                for index, name in enumerate(self.units)
                if any(fnmatchcase(name, pattern) for pattern in call.body[1])
            ]
            return new_method_return(call, "a(ssssssouso)", (rows,))
        if method == "Get":
            index = int(call.header.fields[HeaderFields.path].rpartition("/")[2])
            value = (UNSET | list(self.units.values())[index]).get(call.body[1])
            if value is None:
                return new_error(call, "org.freedesktop.DBus.Error.UnknownProperty")
            return new_method_return(call, "v", (("s" if isinstance(value, str) else "t", value),))
        if method == "SetUnitProperties":
            if call.body[0] == "-.slice":
                return new_error(call, "org.freedesktop.DBus.Error.AccessDenied", "s", ("No",))
            self.sets.append(call.body)
        return new_method_return(call)


@pytest.fixture
def bus(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # A socket's path is too short for some temporary folders.
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind("bus")
        listener.listen()
        bus = FakeBus(listener)
        threading.Thread(target=bus.serve, daemon=True).start()
        bus.systemd = Systemd.connect("unix:path=bus")
        yield bus
        bus.systemd.close()
        listener.shutdown(socket.SHUT_RDWR)


def test_no_bus(tmp_path):
    assert Systemd.connect(f"unix:path={tmp_path}/none") is None


def test_what_systemd_would_write(bus):
    bus.units |= {
        "k.slice": {"DefaultMemoryLow": 5 * PAGE},
        "k-pod.slice": {"MemoryLimit": 9 * PAGE, "DefaultMemoryMin": 2 * PAGE},
        "old.slice": {"MemoryLimit": 9 * PAGE},
        "c.scope": {
            "Slice": "k-pod.slice",
            "MemoryMax": 8 * PAGE + 1,
            "MemorySwapMax": 0,
            "OOMPolicy": "kill",
        },
        "ending.scope": {"Slice": "k.slice", "ActiveState": "inactive"},
    }
    found = bus.systemd.memory_properties([*bus.units, "unknown.scope"])
    assert found["c.scope"] == {
        "memory.min": 2 * PAGE,
        "memory.low": 5 * PAGE,
        "memory.high": "max",
        "memory.max": 8 * PAGE,
        "memory.swap.max": 0,
        "memory.oom.group": 1,
    }
    assert bus.systemd.memory_properties(["c.scope"]) == {"c.scope": found["c.scope"]}
    assert (found["k.slice"]["memory.low"], found["k-pod.slice"]["memory.min"]) == (0, 0)
    assert found["k-pod.slice"]["memory.max"] == "max"
    assert found["old.slice"]["memory.max"] == 9 * PAGE
    assert not found.keys() & {"ending.scope", "unknown.scope"}


def test_replies_out_of_order_reach_their_units(bus):
    expected = {f"c{number}.scope": number * PAGE for number in range(50)}
    bus.units |= {unit: {"Slice": "-.slice", "MemoryMin": size} for unit, size in expected.items()}
    found = bus.systemd.memory_properties(expected)
    assert {unit: files["memory.min"] for unit, files in found.items()} == expected


def test_set_runtime_properties(bus):
    bus.units["k.slice"] = {}
    bus.systemd.set_runtime_properties("k.slice", {"memory.min": 4096, "memory.high": "max"})
    for unit, values, message in [
        ("k.slice", {"memory.oom.group": 1}, "cannot change"),
        ("gone.slice", {"memory.min": 0}, "no active unit"),
        ("-.slice", {"memory.min": 0}, "as root"),
    ]:
        with pytest.raises(MemqosError, match=message):
            bus.systemd.set_runtime_properties(unit, values)
    settings = [("MemoryMin", ("t", 4096)), ("MemoryHigh", ("t", INFINITY))]
    assert bus.sets == [("k.slice", True, settings)]


def test_it_connects_again_after_a_failure(bus):
    bus.hang_up = True
    with pytest.raises(MemqosError, match="Cannot talk to systemd"):
        bus.systemd.memory_properties(["-.slice"])
    bus.hang_up = False
    assert list(bus.systemd.memory_properties(["-.slice"])) == ["-.slice"]
