"""The bounded incident log: two files of JSON lines, each headed by its format version."""

from collections.abc import Iterator
from pathlib import Path

from memqos.linefile import LineFile
from memqos.report.incident import Incident

FORMAT = 1
FILE_LIMIT = 4 * 2**20
_REMEMBERED_IDS = 4096


def log_files(state_dir: str) -> tuple[LineFile[Incident], LineFile[Incident]]:
    """The older file, then the one that is written."""
    older, current = (
        LineFile(Path(state_dir, name), "incidents", FORMAT, Incident)
        for name in ("incidents.1.jsonl", "incidents.jsonl")
    )
    return older, current


def read_incidents(state_dir: str) -> Iterator[Incident]:
    for file in log_files(state_dir):
        yield from file.read()


class IncidentLog:
    def __init__(self, state_dir: str) -> None:
        self._older, self._current = log_files(state_dir)
        self._ids: dict[str, None] = {}
        for incident in read_incidents(state_dir):
            self._remember(incident.id)

    def __contains__(self, incident_id: str) -> bool:
        return incident_id in self._ids

    def append(self, incident: Incident) -> None:
        """Raises OSError if it could not be stored."""
        if self._current.size() > FILE_LIMIT:
            self._current.path.replace(self._older.path)
        self._current.append(incident)
        self._remember(incident.id)

    def _remember(self, incident_id: str) -> None:
        if incident_id:
            self._ids[incident_id] = None
            if len(self._ids) > _REMEMBERED_IDS:
                del self._ids[next(iter(self._ids))]
