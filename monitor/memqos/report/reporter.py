"""Sends each incident to the journal, the incident log and, if asked, the pod's Events."""

import logging
import os
import socket
import sys
from collections import deque

import msgspec

from memqos.kube.pod import Pod
from memqos.report.incident import Incident, IncidentKind
from memqos.report.incident_log import IncidentLog
from memqos.report.pod_events import PodEvents
from memqos.units import printable

log = logging.getLogger(__name__)

_JOURNAL_SOCKET = "/run/systemd/journal/socket"
_BACKLOG = 1024
_WARNING, _NOTICE = 4, 5
# Kubernetes has taken OOMKilling and SystemOOM, and tells of evictions itself.
EVENT_REASONS: dict[str, str] = {
    IncidentKind.OOM_KILL: "MemoryOOMKill",
    IncidentKind.UNEXPECTED_RECLAIM: "MemoryReservationBroken",
    IncidentKind.THROTTLED: "MemoryThrottled",
    IncidentKind.THRASHING: "MemoryThrashing",
    IncidentKind.BROKEN_PROMISE: "MemoryProtectionDrift",
}


def journal_record(incident: Incident) -> bytes:
    """In systemd's native protocol. No value holds a newline, so each field is one line."""
    fields = {
        "MESSAGE": f"{incident.kind} {incident.subject or 'node'}: {incident.message}",
        "PRIORITY": _NOTICE if incident.kind == IncidentKind.CORRECTION else _WARNING,
        "SYSLOG_IDENTIFIER": "memqos",
        "MEMQOS_KIND": incident.kind,
        "MEMQOS_NAMESPACE": incident.namespace,
        "MEMQOS_POD": incident.pod,
        "MEMQOS_CONTAINER": incident.container,
        "MEMQOS_QOS_CLASS": incident.qos_class,
        "MEMQOS_DETAILS": msgspec.json.encode(incident.details).decode(),
    }
    return "".join(f"{k}={printable(str(v))}\n" for k, v in fields.items() if v).encode()


class Reporter:
    def __init__(self, state_dir: str, events: PodEvents | None) -> None:
        self._log = IncidentLog(state_dir)
        self.events = events
        self.unstored: deque[Incident] = deque()  # Waiting for the disk.
        self.dropped = 0
        self._journal = None
        if _is_journal(sys.stdout.fileno()):
            self._journal = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
            self._journal.settimeout(0.1)

    def __contains__(self, incident_id: str) -> bool:
        return incident_id in self._log or any(each.id == incident_id for each in self.unstored)

    def report(self, incident: Incident, pod: Pod | None = None) -> None:
        self.unstored.append(incident)
        if len(self.unstored) > _BACKLOG:
            self.unstored.popleft()
            self.dropped += 1
        self.store(complain=len(self.unstored) == 1)
        self._announce(incident)
        if self.events and pod and (reason := EVENT_REASONS.get(incident.kind)):
            where = f"Container {incident.container}: " if incident.container else ""
            self.events.post(pod, reason, where + incident.message)

    def store(self, complain: bool = False) -> None:
        try:
            while self.unstored:
                self._log.append(self.unstored[0])
                self.unstored.popleft()
        except OSError as error:
            if complain:
                log.error("Incidents wait in memory until they can be stored: %s", error)

    def _announce(self, incident: Incident) -> None:
        try:
            if self._journal:
                self._journal.sendto(journal_record(incident), _JOURNAL_SOCKET)
            else:
                print(msgspec.json.encode(incident).decode(), flush=True)
        except OSError as error:
            log.warning("An incident is only in the incident log: %s", error)


def _is_journal(fd: int) -> bool:
    status = os.fstat(fd)
    return os.environ.get("JOURNAL_STREAM") == f"{status.st_dev}:{status.st_ino}"
