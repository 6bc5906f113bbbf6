import pytest
from hypothesis import given, seed
from hypothesis import strategies as st

from memqos.policy.effective import Level, effective_protection


@pytest.mark.parametrize(
    ("parent", "child", "recursive", "expected"),
    [
        (Level(100, 80, 30), Level(50, 30), False, 30),
        (Level(100, 80, 20), Level(20, 30), False, 20),  # Capped by its usage.
        (Level(100, 40, 80), Level(50, 30), False, 15),  # Overcommitted.
        (Level(100, 0, 30), Level(50, 30), True, 0),  # Voided, even with recursion.
        (Level(100, 80, 0), Level(50, 0), False, 0),
        (Level(100, 80, 0), Level(50, 0), True, 40),
        (Level(100, 60, 20), Level(50, 10), True, 30),
    ],
)
def test_cases(parent, child, recursive, expected):
    assert effective_protection([parent, child], recursive, 1) == [parent.setting, expected]


def test_whole_pages_and_a_direct_child_that_is_not_capped_by_usage():
    chain = [Level(4096, 2 * 4096 + 5, 3 * 4096), Level(4096, 4096)]
    assert effective_protection(chain, False, 4096) == [8192, 0]
    assert effective_protection([], False, 4096) == []


AMOUNTS = st.integers(0, 1 << 40)


@seed(1)
@given(st.lists(st.tuples(AMOUNTS, AMOUNTS), min_size=1, max_size=6), AMOUNTS, st.booleans())
def test_children_share_no_more_than_their_parent_has(children, setting, recursive):
    claims = sum(map(min, children))
    parent = Level(sum(usage for usage, _ in children), setting, claims)
    shares = [effective_protection([parent, Level(*each)], recursive, 1)[1] for each in children]
    assert sum(shares) <= setting
    assert sum(shares) >= min(setting, claims) - len(children)
    if claims <= setting:
        assert all(share >= min(each) for share, each in zip(shares, children, strict=True))


@seed(1)
@given(st.lists(st.builds(Level, AMOUNTS, AMOUNTS, AMOUNTS), max_size=5), st.booleans())
def test_protection_never_grows_down_a_chain_even_from_torn_reads(chain, recursive):
    values = effective_protection(chain, recursive, 4096)
    assert values == sorted(values, reverse=True)
    assert all(value >= 0 and value % 4096 == 0 for value in values)
