import uuid

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from memqos.cgroups.layout import (
    Place,
    Role,
    kubepods_paths,
    locate,
    locate_names,
    reserved_path,
    unit_name,
)
from memqos.kube.pod import QosClass

UID = "0b1c2d3e-1111-4222-8333-444455556666"
ESCAPED = UID.replace("-", "_")
HASH = "5f" * 16
ID = "ab" * 32
GUARANTEED, BURSTABLE, BEST_EFFORT = map(QosClass, ("Guaranteed", "Burstable", "BestEffort"))
SLICE = "/kubepods.slice"
POD = f"{SLICE}/kubepods-burstable.slice/kubepods-burstable-pod{ESCAPED}.slice"
KIND = "/kubelet.slice/kubelet-kubepods.slice"
STRAY = f"kubepods-burstable-pod{ESCAPED}.slice:cri-containerd:{ID}"
CONTAINER = Place(Role.CONTAINER, BURSTABLE, UID, ID)
OUTSIDE = Place(Role.OUTSIDE)
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=100)


@pytest.mark.parametrize(
    ("kubepods", "path", "place"),
    [
        (SLICE, SLICE, Place(Role.KUBEPODS)),
        (SLICE, f"{SLICE}/kubepods-besteffort.slice", Place(Role.QOS, BEST_EFFORT)),
        (SLICE, POD, Place(Role.POD, BURSTABLE, UID)),
        (SLICE, f"{SLICE}/kubepods-pod{HASH}.slice", Place(Role.POD, GUARANTEED, HASH)),
        (SLICE, f"{POD}/cri-containerd-{ID}.scope", CONTAINER),
        (SLICE, f"{POD}/docker-{ID}.scope", CONTAINER),
        (SLICE, f"{POD}/crio-{ID}", CONTAINER),
        (SLICE, f"{POD}/crio-conmon-{ID}.scope", Place(Role.MONITOR, BURSTABLE, UID, ID)),
        (SLICE, f"/system.slice/crio-conmon-{ID}.scope", Place(Role.MONITOR, None, "", ID)),
        (
            SLICE,
            f"{POD}/crio-{ID}.scope/container",
            Place(Role.CONTAINER, BURSTABLE, UID, ID, True),
        ),
        (SLICE, f"{POD}/crio-{ID}.scope/container/a", Place(Role.NESTED, BURSTABLE, UID, ID)),
        (SLICE, f"{POD}/kata_overhead", Place(Role.NESTED, BURSTABLE, UID)),
        (
            SLICE,
            f"/system.slice/containerd.service/{STRAY}",
            Place(Role.CONTAINER, BURSTABLE, UID, ID, stray=True),
        ),
        (SLICE, f"/system.slice/docker-{ID}.scope/system.slice/{STRAY}", OUTSIDE),
        (SLICE, f"/system.slice/docker-{ID}.scope{POD}", OUTSIDE),
        (SLICE, "/", OUTSIDE),
        (SLICE, "/kubepods.slice2", OUTSIDE),
        (
            KIND,
            f"{KIND}/kubelet-kubepods-burstable.slice/kubelet-kubepods-burstable-pod{ESCAPED}.slice"
            f"/cri-containerd-{ID}.scope",
            CONTAINER,
        ),
        ("/kubepods", f"/kubepods/burstable/pod{UID}/{ID}", CONTAINER),
        (
            "/kubepods",
            f"/kubepods/pod{UID}/{ID}/container",
            Place(Role.NESTED, GUARANTEED, UID, ID),
        ),
        ("/kubepods", "/kubepods/system", OUTSIDE),
        ("/kubepods", "/podruntime/kubelet", OUTSIDE),
    ],
)
def test_locate(kubepods, path, place):
    assert locate(path, kubepods) == place


@pytest.mark.parametrize(
    ("parent", "name", "place"),
    [
        ("", "kubepods.slice", Place(Role.KUBEPODS)),
        ("kubepods", "burstable", Place(Role.QOS, BURSTABLE)),
        ("elsewhere", "burstable", OUTSIDE),
        ("kubepods", f"pod{UID}", Place(Role.POD, GUARANTEED, UID)),
        ("besteffort", f"pod{HASH}", Place(Role.POD, BEST_EFFORT, HASH)),
        (f"pod{UID}", ID, Place(Role.CONTAINER, None, UID, ID)),
        (f"crio-{ID}.scope", "container", Place(Role.CONTAINER, None, "", ID, inner=True)),
        ("containerd.service", STRAY, Place(Role.CONTAINER, BURSTABLE, UID, ID, stray=True)),
        ("podruntime", "kubelet", OUTSIDE),
        ("system.slice", f"docker-{ID}.scope", OUTSIDE),
    ],
)
def test_locate_names(parent, name, place):
    assert locate_names(parent, name) == place


def test_kubepods_paths():
    assert kubepods_paths("") == kubepods_paths("/") == (SLICE, "/kubepods")
    assert kubepods_paths("/kubelet") == (KIND, "/kubelet/kubepods")
    assert kubepods_paths("/a-b/c/")[0] == "/a_b.slice/a_b-c.slice/a_b-c-kubepods.slice"


def test_reserved_path():
    assert reserved_path("/system", True) == reserved_path("system.slice", True) == "/system.slice"
    assert reserved_path("/a.slice/a-b.slice", True) == "/a.slice/a-b.slice"
    assert reserved_path("runtime/", False) == "/runtime"


def test_unit_name():
    assert unit_name(f"{POD}/crio-{ID}.scope") == f"crio-{ID}.scope"
    for path in ("/", "/kubepods", f"{POD}/crio-{ID}", f"{POD}/crio-{ID}.scope/system.slice"):
        assert unit_name(path) is None


@st.composite
def containers(draw):
    """A container's path, spelled as a kubelet and a runtime would, and its place."""
    qos = draw(st.sampled_from([GUARANTEED, BURSTABLE, BEST_EFFORT]))
    uid = draw(st.sampled_from([str, lambda value: value.hex]))(draw(st.uuids()))
    container = draw(st.binary(min_size=32, max_size=32)).hex()
    root = draw(st.lists(st.sampled_from(["kubelet", "a-b", "burstable"]), max_size=2))
    names = [*root, "kubepods", *([] if qos is GUARANTEED else [qos.lower()]), f"pod{uid}"]
    leaf = draw(st.sampled_from(["", "crio-"])) + container
    if draw(st.booleans()):
        names = [name.replace("-", "_") for name in names]
        names = ["-".join(names[: end + 1]) + ".slice" for end in range(len(names))]
        leaf = draw(st.sampled_from(["cri-containerd", "crio", "docker"])) + f"-{container}.scope"
    kubepods = "/" + "/".join(names[: len(root) + 1])
    return kubepods, "/" + "/".join([*names, leaf]), Place(Role.CONTAINER, qos, uid, container)


@seeded
@given(containers())
def test_every_container_is_found_by_path_and_by_names(container):
    kubepods, path, place = container
    assert locate(path, kubepods) == place
    by_names = locate_names(*path.split("/")[-2:])
    assert (by_names.pod_uid, by_names.container_id) == (place.pod_uid, place.container_id)


@seeded
@given(containers(), containers(), st.text(min_size=1))
def test_what_a_pod_names_stays_with_that_pod(own, other, text):
    kubepods, path, place = own
    stray = f"/system.slice/kubepods-pod{uuid.UUID(place.pod_uid).hex}.slice:cri-containerd:{ID}"
    for inside in (other[1], f"/{STRAY}", f"/{text}", f"/container{other[1]}"):
        nested = locate(path + inside, kubepods)
        assert (nested.pod_uid, nested.container_id) == (place.pod_uid, place.container_id)
        assert locate(stray + inside, SLICE).pod_uid == uuid.UUID(place.pod_uid).hex
        for name in inside.split("/"):
            by_names = locate_names(path.split("/")[-1], name)
            assert (by_names.pod_uid, by_names.container_id) == ("", place.container_id)
