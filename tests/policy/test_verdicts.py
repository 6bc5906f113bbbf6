import pytest

from memqos.policy.stalls import Stuck, Window, judge_window
from memqos.policy.verdicts import Loss, Scope, judge
from memqos.tracing.records import Circumstance, Side

MIB = 2**20
HARD, SOFT = Loss(Scope.NODE, Side.UNDER_HARD), Loss(Scope.KUBEPODS, Side.UNDER_SOFT)


@pytest.mark.parametrize(
    ("loss", "verdict"),
    [
        (HARD._replace(scope=Scope.POD, audit_found_fault=True), "own_limit"),
        (Loss(Scope.NODE, Side.ABOVE_REQUEST), "above_reservation"),
        (Loss(Scope.NODE, Side.UNKNOWN, has_request=False), "above_reservation"),
        (Loss(Scope.NODE, Side.UNKNOWN), "unjudged"),
        (Loss(Scope.NODE, Side.UNDER_REQUEST), "unprotected"),
        (HARD, "kernel_breach"),
        (HARD._replace(circumstances=Circumstance.ON_MGLRU), "kernel_breach"),
        (HARD._replace(circumstances=Circumstance.ON_LOW_RETRY), "kernel_breach"),
        (HARD._replace(circumstances=Circumstance.JUST_REPAIRED), "unjudged"),
        (HARD._replace(promise_changing=True, audit_found_fault=True), "unjudged"),
        (HARD._replace(files_delivered=False), "unjudged"),
        (HARD._replace(files_delivered=False, audit_found_fault=True), "misconfigured"),
        (SOFT, "kernel_breach"),
        (SOFT._replace(circumstances=Circumstance.ON_MGLRU), "soft_yield"),
        (SOFT._replace(circumstances=Circumstance.ON_LOW_RETRY), "soft_yield"),
        (
            SOFT._replace(circumstances=Circumstance.ON_MGLRU, audit_found_fault=True),
            "misconfigured",
        ),
    ],
)
def test_verdicts(loss, verdict):
    assert judge(loss) == verdict


CHURN = {"reclaimed": 500 * MIB, "reclaimed_by_own_limit": 500 * MIB, "pressure": 4}


@pytest.mark.parametrize(
    ("fields", "was", "stuck"),
    [
        ({"asleep": 9, "pressure": 9}, None, Stuck.THROTTLED),
        ({"asleep": 9}, None, Stuck.THROTTLED),
        ({"asleep": 9, "pressure": 1}, None, None),  # Many tasks, each briefly.
        ({"asleep": 3, "pressure": 3}, None, None),
        ({"asleep": 3, "pressure": 3}, Stuck.THROTTLED, Stuck.THROTTLED),
        (CHURN | {"refaulted": 480 * MIB}, None, Stuck.THRASHING),
        (CHURN, None, None),  # A large file, read once.
        (CHURN | {"refaulted": 480 * MIB, "reclaimed_by_own_limit": 0}, None, None),
    ],
)
def test_stalls(fields, was, stuck):
    assert judge_window(Window(10, **fields), was) is stuck
