"""Random nodes that have been through restarts and tampering."""

from hypothesis import strategies as st

from memqos.config import Config, TierRule
from states import GATE_ON, MIB, TIERED, kubelet, node, put, sized

KUBELETS = st.sampled_from(
    [
        ("1.25", GATE_ON),
        ("1.34", {}),
        ("1.34", GATE_ON),
        ("1.36", GATE_ON),
        ("1.36", GATE_ON | TIERED),
        ("1.37", {}),
        ("1.37", TIERED | {"memoryThrottlingFactor": 0.8}),
    ]
)
CONFIGS = st.builds(
    Config,
    mode=st.just("enforce"),
    reservation=st.sampled_from(["kubelet", "tiered"]),
    guard_kubelet_values=st.booleans(),
    tiers=st.sampled_from([(), (TierRule("default", "hard"),), (TierRule("default", "soft"),)]),
)
SIZES = st.sampled_from([(0, 0), (16, 0), (16, 64), (32, 32), (100, 100), (1, 1)])
WISHES = st.sampled_from([None, None, "soft", "none", "unmanaged"])


@st.composite
def disturbed_nodes(draw):
    restarted = draw(st.booleans())
    pods = []
    for number in range(draw(st.integers(1, 4))):
        wish = draw(WISHES)
        annotations = {"memqos.io/protection": wish} if wish else {}
        age = 500 if restarted else -100
        pods.append(sized(f"pod-{number}", *draw(SIZES), age=age, annotations=annotations))
    version, config = draw(KUBELETS)
    state = node(*pods, version=version, config=config)
    if restarted:
        state.kubelet = kubelet(*draw(KUBELETS))
    for _ in range(draw(st.integers(0, 4))):
        path = draw(st.sampled_from(sorted(state.cgroups)))
        file = draw(st.sampled_from(["memory.min", "memory.low", "memory.high"]))
        put(state, path, {file: draw(st.sampled_from([0, 8, 50, 500])) * MIB})
    return state, draw(CONFIGS)
