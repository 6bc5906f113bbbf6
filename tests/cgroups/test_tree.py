import pytest

from memqos.cgroups import files, tree
from memqos.cgroups.files import Mount, find_mount
from memqos.cgroups.tree import find_kubepods, read_cgroup, scan
from memqos.errors import MemqosError

ID = "ab" * 32
SLICE = "/kubepods.slice"
POD = f"{SLICE}/kubepods-pod{'1' * 32}.slice"
SCOPE = f"{POD}/crio-{ID}.scope"
STRAY = f"/system.slice/containerd.service/kubepods-pod{'1' * 32}.slice:cri-containerd:{ID}"
KIND = "/kubelet.slice/kubelet-kubepods.slice"


@pytest.fixture
def mount(tmp_path):
    return Mount(str(tmp_path))


@pytest.fixture
def make(tmp_path):
    def make(path, contents=None):
        folder = tmp_path / path.lstrip("/")
        folder.mkdir(parents=True, exist_ok=True)
        for name, text in (contents or {}).items():
            (folder / name).write_text(f"{text}\n")
        return folder

    return make


@pytest.mark.parametrize(
    ("path", "contents", "message"),
    [
        ("/", {}, "No cgroup v2"),
        ("/memory", {}, "unified_cgroup_hierarchy"),
        ("/", {"cgroup.controllers": "cpu io"}, "no memory controller"),
    ],
)
def test_an_unfit_mount_is_explained(mount, make, path, contents, message):
    make(path, contents)
    with pytest.raises(MemqosError, match=message):
        find_mount(mount.path)


def test_recursive_protection_comes_from_the_mount_options(mount, make, monkeypatch):
    table = f"cgroup2 {mount.path} cgroup2 rw,nsdelegate,memory_recursiveprot 0 0"
    root = make("/", {"cgroup.controllers": "cpu memory", "mounts": table})
    assert find_mount(mount.path) == Mount(mount.path, False)
    monkeypatch.setattr(files, "_MOUNT_TABLE", str(root / "mounts"))
    assert find_mount(mount.path) == Mount(mount.path, True)


def test_readers(mount, make):
    pressure = "some avg10=0.00 total=1500000\nfull avg10=0.00 total=250000"
    folder = make(
        POD,
        {
            "memory.min": 4096,
            "memory.max": "max",
            "memory.stat": "anon 1\nfile 2",
            "memory.pressure": pressure,
            "cgroup.procs": "\n".join(map(str, range(5000))),
        },
    )
    cgroup = read_cgroup(mount, POD, SLICE)
    assert cgroup.id == folder.stat().st_ino
    assert cgroup.values == {"memory.min": 4096, "memory.max": "max"}
    assert files.read_int(mount, POD, "memory.min") == 4096
    assert files.read_keyed(mount, POD, "memory.stat") == {"anon": 1, "file": 2}
    assert files.read_pressure(mount, POD) == (1.5, 0.25)
    assert files.read_pids(mount, POD) == list(range(1, 5000))


def test_a_cgroup_that_has_gone_reads_as_none(mount):
    assert read_cgroup(mount, POD, SLICE) is None
    assert files.read_int(mount, POD, "memory.current") is None
    assert files.read_keyed(mount, POD, "memory.stat") is None
    assert files.read_pressure(mount, POD) is None
    assert files.read_pids(mount, POD) is None


def test_scan_stops_at_containers_and_finds_strays(mount, make):
    for path in (f"{SCOPE}/container/deep", f"{SCOPE}/other", f"{STRAY}/deep", "/a/b/c", "/z"):
        make(path)
    make("/system.slice/ssh.service")
    assert list(scan(mount, SLICE, ["/a/b", "/missing", "/"])) == [
        *(SLICE, POD, SCOPE, f"{SCOPE}/container"),
        *("/system.slice", "/system.slice/containerd.service", STRAY),
        *("/a", "/a/b"),
    ]


def test_the_driver_with_live_pods_wins(mount, make):
    assert find_kubepods(mount, "/") is None
    make(POD, {"cgroup.events": "populated 0"})
    assert find_kubepods(mount, "/") == SLICE
    make(f"/kubepods/burstable/pod{'2' * 32}", {"cgroup.events": "populated 1"})
    assert find_kubepods(mount, "/") == "/kubepods"


def test_a_node_in_a_container(mount, make, monkeypatch):
    first, second = (f"/system.slice/docker-{digit * 64}.scope" for digit in "12")
    make(first + KIND)
    assert find_kubepods(mount, "/kubelet") == first + KIND
    make(second + KIND)
    assert find_kubepods(mount, "/kubelet") is None
    monkeypatch.setattr(tree, "_cgroup_of", lambda pid: f"{second}/kubelet.slice/kubelet.service")
    assert find_kubepods(mount, "/kubelet", kubelet_pid=1) == second + KIND
