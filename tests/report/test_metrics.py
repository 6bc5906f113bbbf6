import os
import subprocess
import time
from pathlib import Path

from manual import promtool, table
from memqos.report import metrics
from memqos.report.exposition import Exposition
from memqos.report.metrics import METRICS, NODE, Ledger, Subject

GOLDEN = Path(__file__).parents[1] / "data/metrics.prom"
DB = Subject("shop", "db", "app", "Guaranteed")
WEB = Subject("shop", "web", "app", "Burstable")
LONG_AGO, NEVER_NEW = float("-inf"), float("inf")


def exposition(ledger):
    return Exposition(ledger).render(NEVER_NEW).decode().partition("# HELP process_")[0]


def full_ledger():
    ledger = Ledger()
    for metric in METRICS:
        subject = DB if metric.per_container else NODE
        ledger.set(metric, subject, 1, *(f"some-{label}" for label in metric.labels))
    ledger.add(metrics.RECLAIMED, NODE, 4096, "kswapd", "node")
    return ledger


def values(ledger, label, last_scrape=NEVER_NEW):
    return {
        series.labels(metric)[label]: value
        for metric, readings in ledger.readings(last_scrape)
        for series, value in readings
    }


def test_a_later_scrape_equals_a_first_one():
    ledger = full_ledger()
    kept = Exposition(ledger)
    for change in (
        lambda: ledger.add(metrics.OOM_KILLS, WEB, 1, "pod"),
        lambda: ledger.add(metrics.OOM_KILLS, WEB, 1, "pod"),
        lambda: ledger.set(metrics.STUCK, WEB._replace(pod="a\r\nb\x85"), 1, "throttled"),
        lambda: ledger.forget(DB),
    ):
        before = kept.render(NEVER_NEW).decode().partition("# HELP process_")[0]
        change()
        kept.render(LONG_AGO)
        after = kept.render(NEVER_NEW).decode().partition("# HELP process_")[0]
        assert before != after == exposition(ledger)


def test_exposition_matches_the_golden_file():
    """Run with UPDATE_GOLDEN=1 to accept a change."""
    text = exposition(full_ledger())
    if os.environ.get("UPDATE_GOLDEN"):
        GOLDEN.write_text(text)
    assert text == GOLDEN.read_text()
    assert text.count("# TYPE ") == len(METRICS)


def test_promtool_accepts_the_exposition():
    result = subprocess.run(
        [promtool(), "check", "metrics"],
        input=exposition(full_ledger()),
        capture_output=True,
        text=True,
    )
    assert (result.returncode, result.stderr) == (0, "")


def test_the_manual_lists_every_metric():
    for heading, per_container in (("Per container", True), ("Per node", False)):
        listed = [
            (name, kind, tuple(labels.replace(",", "").split()))
            for name, kind, labels, _ in table("metrics.md", heading)
        ]
        assert listed == [each[:3] for each in METRICS if each.per_container == per_container]


def test_only_a_new_counter_reads_zero():
    ledger = Ledger()
    ledger.add(metrics.THROTTLED, DB, 2)
    last_scrape = time.monotonic()
    ledger.add(metrics.THROTTLED, DB, 3)
    ledger.add(metrics.THROTTLED, WEB, 7)
    ledger.set(metrics.FLOOR, DB._replace(pod="gauged"), 64, "hard")
    assert values(ledger, "pod", last_scrape) == {"db": 5, "web": 0, "gauged": 64}
    assert values(ledger, "pod", LONG_AGO) == {"db": 0, "web": 0, "gauged": 64}
    assert values(ledger, "pod", time.monotonic()) == {"db": 5, "web": 7, "gauged": 64}


def test_replacing_a_gauge_drops_only_its_own_series():
    ledger = Ledger()
    ledger.replace(metrics.STUCK, [(DB, ("throttled",), 1), (WEB, ("thrashing",), 1)])
    ledger.add(metrics.THROTTLED, DB, 9)
    ledger.replace(metrics.STUCK, [])
    assert values(ledger, "pod") == {"db": 9}
    assert ledger.subjects() == [DB]


def test_a_forgotten_subject_has_no_series_and_can_return():
    ledger = Ledger()
    ledger.add(metrics.THROTTLED, DB, 9)
    ledger.replace(metrics.STUCK, [(DB, ("throttled",), 1)])
    ledger.forget(DB)
    ledger.replace(metrics.STUCK, [])
    assert exposition(ledger) == ""
    ledger.add(metrics.THROTTLED, DB, 1)
    assert values(ledger, "pod") == {"db": 1}


def test_counters_are_those_that_moved():
    ledger = Ledger()
    ledger.add(metrics.THROTTLED, DB, 0)
    ledger.add(metrics.OOM_KILLS, DB, 1, "pod")
    ledger.set(metrics.FLOOR, DB, 64, "hard")
    assert ledger.counters(DB) == {(metrics.OOM_KILLS, ("pod",)): 1}
