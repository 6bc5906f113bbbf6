"""The manual's tables and thresholds against the code."""

import pytest

from manual import sections, table
from memqos.enforce.enforcer import TRUCE_SECONDS
from memqos.live.gauges import STALE_PODS_SECONDS
from memqos.policy import risks, stalls
from memqos.policy.findings import SUM_PATIENCE, Kind, Severity
from memqos.policy.node_audit import KUBELET_START_SECONDS
from memqos.policy.verdicts import UNEXPECTED, Verdict
from memqos.tracing.hooks import SIGNALS


def test_every_finding_is_described():
    rows = table("findings.md", "Kinds")
    assert [row[0] for row in rows] == list(Kind)
    for kind, severity, _, meaning, remedy in rows:
        assert severity in list(Severity), kind
        assert all((meaning, remedy)), kind


def test_every_verdict_is_described():
    listed = [(row[0], row[2] == "yes") for row in table("metrics.md", "Verdicts")]
    assert listed == [(verdict, verdict in UNEXPECTED) for verdict in Verdict]


def test_every_traced_signal_is_described():
    assert set(SIGNALS) <= {row[0] for row in table("alerts.md", "MemQoSBlind")}


@pytest.mark.parametrize(
    ("page", "heading", "words"),
    [
        ("findings.md", "Kinds", f"hard-reserve over {risks.HARD_RESERVATION_LIMIT:.0%}"),
        ("findings.md", "Kinds", f"idle cache, over {risks.HELD_CACHE:.0%}"),
        ("findings.md", "Kinds", f"under {risks.SHORTAGE:.0%} left"),
        ("findings.md", "Kinds", f"alone for {TRUCE_SECONDS // 60} minutes"),
        ("findings.md", "When a finding waits", f"wrong for {SUM_PATIENCE:.0f} seconds"),
        ("findings.md", "When a finding waits", f"get {KUBELET_START_SECONDS:.0f} seconds"),
        ("alerts.md", "MemQoSStuckThrottled", f"from {stalls.THROTTLED_SHARE:.0%} of its time"),
        ("alerts.md", "MemQoSThrashing", f"waited {stalls.THRASHING_SHARE:.0%} of its time"),
        ("alerts.md", "MemQoSBlind", f"over {STALE_PODS_SECONDS} seconds old"),
        ("alerts.md", "MemQoSCompetingWriter", f"alone for {TRUCE_SECONDS // 60} minutes"),
    ],
)
def test_thresholds_are_the_codes(page, heading, words):
    assert words in " ".join(sections(page)[heading].split())
