"""Where each BPF program is attached, chosen by what this kernel has and never by its version."""

from collections.abc import Callable
from typing import Literal, NamedTuple

Probes = Literal["fentry", "kprobe"]
Moment = Literal["entry", "exit", "tracepoint"]

# What can be seen, and the handlers that it cannot do without. Of A|B, either will do.
SIGNALS = {
    "reclaim": ("enter_isolate|enter_lruvec",),
    "stalls": ("begin_direct", "end_direct", "begin_limit", "end_limit"),
    "throttling": ("leave_high", "enter_sleep", "leave_sleep"),
    "oom_kills": ("enter_decision", "enter_kill", "leave_decision"),
    "writers": ("enter_write", "leave_write"),
}


class Hook(NamedTuple):
    handler: str
    moment: Moment
    target: str
    is_spare: bool = False

    def program(self, probes: Probes) -> str:
        return f"{self.handler}_{'tracepoint' if self.moment == 'tracepoint' else probes}"


_TRACEPOINTS = {
    "cgroup_born": "cgroup_mkdir",
    "cgroup_removed": "cgroup_rmdir",
    "end_direct": "mm_vmscan_direct_reclaim_end",
    "begin_direct": "mm_vmscan_direct_reclaim_begin",
    "end_limit": "mm_vmscan_memcg_reclaim_end",
    "begin_limit": "mm_vmscan_memcg_reclaim_begin",
}
# Where evict_folios() has its lruvec and its scan_control. They moved in v6.17.
_EVICT_HANDLERS = {"enter_evict": (0, 1), "enter_sized_evict": (1, 2)}
_ISOLATORS = ("isolate_lru_folios", "isolate_lru_pages")  # Renamed in v6.1.
# Debian's 5.10 has reclaim_high() only as a renamed clone. The handler around it gained its
# underscores in v6.18.
_HIGH_HANDLERS = ("__mem_cgroup_handle_over_high", "mem_cgroup_handle_over_high")
_VITAL_TARGETS = (
    *_ISOLATORS,
    "mm_vmscan_lru_shrink_inactive",
    "shrink_lruvec",
    "evict_folios",
    "cgroup_file_write",
)


def choose_hooks(parameters: Callable[[str], tuple[str, ...] | None]) -> list[Hook]:
    """Exits come before their entries, so that no entry is ever left without its exit."""
    hooks = [Hook(handler, "tracepoint", name) for handler, name in _TRACEPOINTS.items()]

    def around(function: str, enter: str | None, leave: str | None) -> bool:
        if parameters(function) is None:
            return False
        if leave:
            hooks.append(Hook(leave, "exit", function))
        if enter:
            hooks.append(Hook(enter, "entry", function))
        return True

    def takes_lruvec(function: str, at: int, scan_at: int) -> bool:
        names = dict(enumerate(parameters(function) or ()))
        return (names.get(at), names.get(scan_at)) == ("lruvec", "sc")

    evicts = [name for name, at in _EVICT_HANDLERS.items() if takes_lruvec("evict_folios", *at)]
    isolates = [name for name in _ISOLATORS if takes_lruvec(name, 1, 4)]
    if evicts:
        around("evict_folios", evicts[0], "leave_evict")
    # If the kernel has MGLRU and it cannot be traced, any count would be silently short.
    if evicts or parameters("lru_gen_init_lruvec") is None:
        if isolates:
            hooks.append(Hook("shrank_inactive", "tracepoint", "mm_vmscan_lru_shrink_inactive"))
            around(isolates[0], "enter_isolate", None)
        else:
            around("shrink_lruvec", "enter_lruvec", "leave_lruvec")

    if not around("reclaim_high", "enter_high", "leave_high"):
        any(around(name, "enter_high_handler", "leave_high") for name in _HIGH_HANDLERS)
    around("schedule_timeout_killable", "enter_sleep", "leave_sleep")

    around("mem_cgroup_print_oom_meminfo", None, "leave_report")
    around("__oom_kill_process", "enter_kill", None)
    around("oom_kill_process", "enter_decision", "leave_decision")
    around("cgroup_file_write", "enter_write", "leave_write")
    return hooks


def with_spares(hooks: list[Hook], probes: Probes) -> list[Hook]:
    """Add a second copy of each program that must not be skipped. Running twice changes nothing.

    Since v5.12 ("bpf: Add per-program recursion prevention mechanism") a CPU skips a program while
    a task that it preempted is inside it. Kprobes are never preempted.
    """
    if probes == "kprobe":
        return hooks
    return hooks + [hook._replace(is_spare=True) for hook in hooks if _is_vital(hook)]


def _is_vital(hook: Hook) -> bool:
    """Kills, births and removals need no spare: the kernel handles them one at a time."""
    return hook.target in _VITAL_TARGETS or (hook.target, hook.moment) == ("reclaim_high", "exit")


def visible_signals(handlers: set[str]) -> frozenset[str]:
    return frozenset(
        name
        for name, needed in SIGNALS.items()
        if all(handlers.intersection(each.split("|")) for each in needed)
    )
