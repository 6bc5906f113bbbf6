"""The pods that a set of manifests asks for."""

import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from msgspec import Struct

from memqos.documents import Source, read_bytes
from memqos.errors import MemqosError
from memqos.kube.admission import Admission
from memqos.kube.fields import Field
from memqos.kube.pod import Pod
from memqos.kube.settings import KubeletSettings
from memqos.units import printable, quoted

MAX_PODS = 50_000

_SUFFIXES = (".yaml", ".yml", ".json")
# The API groups in which each kind means what we take it to. Old versions have the same fields.
_WORKLOAD_GROUPS = {
    "Pod": ("",),
    "ReplicationController": ("",),
    "Deployment": ("apps", "extensions"),
    "ReplicaSet": ("apps", "extensions"),
    "DaemonSet": ("apps", "extensions"),
    "StatefulSet": ("apps",),
    "Job": ("batch", "extensions"),
    "CronJob": ("batch",),
    "DeploymentConfig": ("apps.openshift.io",),
    "Rollout": ("argoproj.io",),
}


class Workload(Struct, frozen=True):
    pod: Pod
    kind: str = "Pod"
    replicas: int = 1


class Manifests(Struct, frozen=True):
    workloads: list[Workload]
    warnings: list[str]
    skipped: dict[str, int]  # How many objects of each kind make no pods.


def read_sources(path: Path) -> list[Source]:
    """A file, or the YAML and JSON files anywhere under a directory, hidden ones aside."""
    if not path.is_dir():
        return [Source(read_bytes(path), str(path))]
    files = [
        each
        for each in sorted(path.rglob("*"))
        if each.suffix.lower() in _SUFFIXES
        and not any(part.startswith(".") for part in each.relative_to(path).parts)
        and each.is_file()
    ]
    if not files:
        raise MemqosError(
            f"{printable(str(path))} has no .yaml, .yml or .json file.", "Check the path."
        )
    return [Source(read_bytes(each), str(each)) for each in files]


def parse_manifests(sources: Sequence[Source], settings: KubeletSettings) -> Manifests:
    """Workloads in input order, defaulted as a cluster with these features would."""
    objects = [
        found
        for source in sources
        for index, document in enumerate(source.documents)
        for found in _objects(Field(document, source, index))
    ]
    if not any(kind for kind, _ in objects):
        raise MemqosError(
            f"There is no Kubernetes object in {', '.join(each.name for each in sources[:3])}.",
            "Give manifests, each with its kind.",
        )
    admission = Admission(settings)
    skipped: Counter[str] = Counter()
    candidates = []
    for kind, obj in objects:
        if _is_workload(kind, obj):
            candidates.append((kind, obj))
        elif not admission.learn(kind, obj):
            skipped[printable(kind) or "without a kind"] += 1
            if _has_pod_template(obj):
                admission.warn(obj, f"The pods of this {quoted(kind)} are not counted.")

    present = {_identity(kind, obj) for kind, obj in candidates}
    seen = set()
    workloads: list[Workload] = []
    total = 0
    for kind, obj in candidates:
        _, namespace, name = identity = _identity(kind, obj)
        owners = obj["metadata"]["ownerReferences"].entries()
        # `kubectl get all` lists a Deployment, its ReplicaSets and their pods: count them once.
        if any((each["kind"].text(), namespace, each["name"].text()) in present for each in owners):
            continue
        if name and identity in seen:
            admission.warn(obj, f"{kind} {quoted(name)} is given again, and is counted again.")
        seen.add(identity)
        template, replicas = _template(kind, obj)
        total += replicas
        if total > MAX_PODS:
            raise obj.error(
                f"The manifests ask for more than {MAX_PODS:,} pods.", "Give one node's pods."
            )
        name = name or obj["metadata"]["generateName"].text() or f"unnamed-{len(workloads) + 1}"
        workloads.append(Workload(admission.admit(template, namespace, name), kind, replicas))
    return Manifests(workloads, admission.warnings, dict(skipped))


def _objects(field: Field, implied_kind: str = "") -> Iterator[tuple[str, Field]]:
    if isinstance(field.value, list):
        for entry in field.entries():
            if entry.value is not None:
                yield from _objects(entry, implied_kind)
        return
    if not isinstance(field.value, dict):
        raise field.error("This is not a Kubernetes object.", "Give manifests in YAML or JSON.")
    kind = field["kind"].text() or implied_kind
    spec = field["spec"].value
    if "items" in field.value and (not kind or kind.endswith("List")):
        for entry in field["items"].entries():
            yield from _objects(entry, kind.removesuffix("List"))
    elif not kind and isinstance(spec, dict) and "containers" in spec:
        yield "Pod", field
    else:
        yield kind, field


def _is_workload(kind: str, obj: Field) -> bool:
    if kind not in _WORKLOAD_GROUPS:
        letters = "".join(filter(str.isalnum, unicodedata.normalize("NFKC", kind))).lower()
        for known in _WORKLOAD_GROUPS:
            if letters == known.lower():
                raise obj["kind"].error(f"There is no kind {quoted(kind)}.", f"Write {known}.")
        return False
    group = obj["apiVersion"].text().rpartition("/")[0]
    # A Rollout may borrow its template from a Deployment, which is counted on its own.
    borrows = kind == "Rollout" and obj["spec"]["template"].value is None
    return (not group or group in _WORKLOAD_GROUPS[kind]) and not borrows


def _has_pod_template(obj: Field) -> bool:
    value = obj.value
    for _ in range(5):
        if not isinstance(value, dict):
            break
        if "containers" in value:
            return True
        value = value.get("spec") or value.get("template") or value.get("jobTemplate")
    return isinstance(value, dict) and "containers" in value


def _identity(kind: str, obj: Field) -> tuple[str, str, str]:
    return kind, obj["metadata"]["namespace"].text() or "default", obj["metadata"]["name"].text()


def _template(kind: str, obj: Field) -> tuple[Field, int]:
    """The pod's manifest, and how many such pods run at once."""
    if kind == "Pod":
        return obj, 1
    spec = obj["spec"]["jobTemplate"]["spec"] if kind == "CronJob" else obj["spec"]
    if kind in ("Job", "CronJob"):
        parallel = spec["parallelism"].count(1)
        return spec["template"], min(parallel, spec["completions"].count(parallel))
    return spec["template"], 1 if kind == "DaemonSet" else spec["replicas"].count(1)
