"""A node made of plain files, which the commands read as they would a real one."""

import json
import socket
import threading
import uuid
from contextlib import contextmanager
from pathlib import Path

import msgspec
from click.testing import CliRunner

from memqos import __version__
from memqos.cli.main import cli
from memqos.config import load_config
from memqos.live.activity import Status
from memqos.report.incident import Incident
from memqos.report.incident_log import IncidentLog
from memqos.snapshot import findings_at_a_look
from memqos.survey import survey
from memqos.tracing.hooks import SIGNALS

MIB = 2**20
SNAPSHOTS = Path(__file__).parent / "data/snapshots"
# Taken in a guest during the demo's broken promise. Never replace it: it stands for old files.
FORMAT_1 = SNAPSHOTS / "format-1.json"
_UNSET = {"memory.min": 0, "memory.low": 0, "memory.high": "max", "memory.max": "max"}


def run(*arguments, **options):
    return CliRunner().invoke(cli, list(map(str, arguments)), catch_exceptions=False, **options)


class FileNode:
    """Kubelet 1.37 with TieredReservation and the cgroupfs driver. Sizes are in MiB."""

    def __init__(self, folder, capacity=1024, **kubelet):
        self.folder, self.pods = folder, []
        self.state_dir, self.socket = str(folder / "state"), str(folder / "s")
        self.kubepods = folder / "cgroup/kubepods"
        for path in (self.kubepods, self.kubepods / "burstable", self.kubepods / "besteffort"):
            self._make(path, {}, 0)
        self.set(self.kubepods, {"memory.max": capacity * MIB})
        (folder / "cgroup/cgroup.controllers").write_text("cpu memory\n")
        kubelet = {"memoryReservationPolicy": "TieredReservation", **kubelet}
        (folder / "kubelet.json").write_text(json.dumps({"kind": "KubeletConfiguration"} | kubelet))
        self.config, self._keys = folder / "memqos.json", {}
        self.configure(
            node_name="node",
            cgroup_mount=str(folder / "cgroup"),
            pods_file=str(folder / "pods.json"),
            kubelet_config=str(folder / "kubelet.json"),
            kubelet_version="1.37",
            node_memory_bytes=capacity * MIB,
            state_dir=self.state_dir,
            socket=self.socket,
        )

    def configure(self, **keys):
        self._keys |= keys
        self.config.write_text(json.dumps(self._keys))

    def add_pod(self, name, request=0, limit=0, used=8, namespace="shop", uid=None, **metadata):
        """Returns the pod's cgroup. `used` is half anonymous and half cache."""
        tier = "besteffort" if not request else "" if request == limit else "burstable"
        api_uid, container = str(uuid.uuid4()), uuid.uuid4().hex * 2
        path = self.kubepods / tier / f"pod{uid or api_uid}"
        file = "memory.low" if tier else "memory.min"
        values = {file: request * MIB, "memory.max": limit * MIB or "max"}
        self._make(path, values, used)
        self._make(path / container, values | {"memory.oom.group": 1}, used)
        sums = {"memory.current": used * MIB, file: request * MIB}
        for above in {self.kubepods, self.kubepods / tier}:
            more = sums | ({"memory.min": request * MIB} if above == self.kubepods else {})
            self.set(above, {f: int((above / f).read_text()) + n for f, n in more.items()})

        sizes = {"requests": request, "limits": limit}
        resources = {key: {"memory": f"{n}Mi", "cpu": "1"} for key, n in sizes.items() if n}
        status = {"name": "app", "containerID": f"c://{container}", "state": {"running": {}}}
        self.pods.append(
            {
                "metadata": {"name": name, "namespace": namespace, "uid": api_uid, **metadata},
                "spec": {"containers": [{"name": "app", "resources": resources}]},
                "status": {"phase": "Running", "containerStatuses": [status]},
            }
        )
        return path

    def set(self, cgroup, values):
        for file, value in values.items():
            (cgroup / file).write_text(f"{value}\n")

    def log(self, time, kind="oom_kill", pod="db", message="Killed.", **fields):
        fields = {"namespace": "shop", "container": "app"} | fields
        incident = Incident(time=time, kind=kind, pod=pod, message=message, **fields)
        IncidentLog(self.state_dir).append(incident)

    def publish(self):
        (self.folder / "pods.json").write_text(json.dumps({"items": self.pods}))

    def run(self, *arguments, **options):
        self.publish()
        return run(*arguments, "--config", self.config, **options)

    def json(self, *arguments):
        return json.loads(self.run(*arguments, "-o", "json").stdout)

    @contextmanager
    def daemon(self, **fields):
        """Answer on the socket with the node as it is now, and with these fields."""
        self.publish()
        config = load_config(self.config)
        state = survey(config)
        status = {
            **{"version": __version__, "mode": "observe", "loader": "libbpf", "state": state},
            **{"started_at": state.taken_at - 3600, "recent_seconds": 900, "activity": ()},
            **{"signals": tuple(SIGNALS), "pods_stale_seconds": 0.0, "gone_pods": ()},
            "findings": tuple(findings_at_a_look(state, config)),
        }
        with self.answering(msgspec.json.encode(Status(**status | fields))):
            yield

    @contextmanager
    def answering(self, data):
        def serve():
            while True:
                try:
                    client, _ = listener.accept()
                except OSError:
                    return
                with client:
                    client.sendall(data)

        with socket.create_server(self.socket, family=socket.AF_UNIX) as listener:
            thread = threading.Thread(target=serve)
            thread.start()
            try:
                yield
            finally:
                listener.shutdown(socket.SHUT_RDWR)
                thread.join()
                Path(self.socket).unlink()

    def _make(self, path, values, used):
        path.mkdir(parents=True)
        half = used * MIB // 2
        usage = {"memory.current": used * MIB, "memory.stat": f"anon {half}\nfile {half}"}
        self.set(path, _UNSET | usage | values)
