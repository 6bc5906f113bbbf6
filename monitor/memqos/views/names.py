"""Finding the pod that an operator means."""

import difflib

from memqos.errors import MemqosError
from memqos.kube.pod import Pod
from memqos.snapshot import Snapshot
from memqos.units import quoted

Name = tuple[str, str]  # A namespace and a pod.


def known_pods(snapshot: Snapshot) -> dict[Name, Pod | None]:
    """A name that was used again means the living pod. None: only incidents remember it."""
    pods: dict[Name, Pod | None] = {
        (each.namespace, each.pod): None
        for each in snapshot.incidents
        if each.namespace and each.pod
    }
    gone = snapshot.daemon.gone_pods if snapshot.daemon else ()
    listed = sorted(snapshot.state.pods, key=lambda pod: (pod.active, not pod.terminating))
    return pods | {(pod.namespace, pod.name): pod for pod in (*gone, *listed)}


def find_pod(snapshot: Snapshot, text: str) -> tuple[Name, Pod | None]:
    """Takes NAMESPACE/POD, NAMESPACE/POD/CONTAINER, or a POD that only one namespace has."""
    pods = known_pods(snapshot)
    parts = tuple(text.strip().strip("/").split("/")[:2])
    matches = sorted(name for name in pods if name[-len(parts) :] == parts)
    if len(matches) == 1:
        return matches[0], pods[matches[0]]
    if matches:
        raise MemqosError(
            f"Several namespaces have a pod {quoted(text)}.", f"Did you mean {_either(matches)}?"
        )
    typed = parts[-1].lower()[:253]
    close = difflib.get_close_matches(typed, {pod for _, pod in pods})
    similar = sorted(
        (name for name in pods if name[1] in close or (typed and name[1].startswith(typed))),
        key=lambda name: (name[1] != typed, name[0] != parts[0], name),
    )
    raise MemqosError(
        f"Node {snapshot.state.name} has no pod {quoted(text)}.",
        f"Did you mean {_either(similar)}?"
        if similar
        else "`memqos top` lists its pods. `kubectl get pod -o wide` shows a pod's node.",
    )


def _either(names: list[Name]) -> str:
    return " or ".join("/".join(name) for name in names[:3])
