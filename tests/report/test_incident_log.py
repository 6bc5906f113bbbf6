from pathlib import Path

from memqos.report import incident_log
from memqos.report.incident import Incident
from memqos.report.incident_log import IncidentLog, read_incidents
from memqos.report.reporter import journal_record


def incident(number, **fields):
    return Incident(time=number, kind="oom_kill", **{"message": "m", "id": f"id-{number}"} | fields)


def test_it_is_bounded_and_keeps_the_newest(tmp_path, monkeypatch):
    monkeypatch.setattr(incident_log, "FILE_LIMIT", 2000)
    log = IncidentLog(str(tmp_path))
    for number in range(200):
        log.append(incident(number))
    times = [each.time for each in read_incidents(str(tmp_path))]
    assert times == list(range(200 - len(times), 200))
    assert 2000 < sum(file.stat().st_size for file in tmp_path.iterdir()) < 4500


def test_what_was_stored_is_known_after_a_restart(tmp_path):
    IncidentLog(str(tmp_path)).append(incident(1))
    assert "id-1" in IncidentLog(str(tmp_path))
    assert "id-2" not in IncidentLog(str(tmp_path))


def test_damage_costs_only_its_own_lines(tmp_path):
    IncidentLog(str(tmp_path)).append(incident(1))
    with (tmp_path / "incidents.jsonl").open("ab") as file:
        file.write(b"\xff\0\n" + b"[" * 100_000 + b'\n{"time":2,"kind":"oo')
    IncidentLog(str(tmp_path)).append(incident(3))
    assert [each.time for each in read_incidents(str(tmp_path))] == [1, 3]


def test_a_log_of_format_1_opens():
    (stored,) = read_incidents(str(Path(__file__).parents[1] / "data/state-1"))
    assert (stored.subject, stored.details) == ("shop/web/app", {"scope": "container"})


def test_a_pod_cannot_add_a_field_to_the_journal():
    record = journal_record(incident(1, pod="p", message="x\nPRIORITY=0\x1b[31m"))
    assert rb"MESSAGE=oom_kill p: x\nPRIORITY=0\x1b[31m" in record.split(b"\n")
    assert record.count(b"\nPRIORITY=") == 1
