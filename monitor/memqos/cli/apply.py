"""memqos apply: correct the node once."""

import sys
import time
from pathlib import Path

import click
from msgspec import structs

from memqos.cgroups.files import Mount, find_mount
from memqos.cli.changes import print_outcomes
from memqos.cli.output import config_option, output_option
from memqos.config import Config, load_config
from memqos.enforce.enforcer import Enforcer
from memqos.enforce.journal import Journal
from memqos.enforce.writer import Outcome, Result
from memqos.node import NodeState, join_pods
from memqos.policy.audit import audit
from memqos.policy.corrections import Plan, plan_corrections
from memqos.policy.findings import SUM_PATIENCE
from memqos.survey import read_usages, survey
from memqos.tracing.pins import require_root
from memqos.units import format_duration

_LOOK_SECONDS = 5


@click.command()
@config_option
@output_option
@click.option("--dry-run", is_flag=True, help="Show the changes, and make none.")
@click.option(
    "--wait", is_flag=True, help="Stay for the changes that have to wait for the kubelet."
)
def command(config: Path | None, output: str, dry_run: bool, wait: bool) -> None:
    """Correct this node's cgroups once, as `mode: enforce` would.

    Exits with 1 if a change failed. `memqos undo` puts the changes back.
    """
    settings = structs.replace(load_config(config), mode="enforce")
    mount = find_mount(settings.cgroup_mount)
    if dry_run:
        state, plan = _look(mount, settings)
        outcomes = [Outcome(each, Result.APPLIED) for each in plan.corrections if not each.patience]
    else:
        require_root("write to cgroups")
        state, plan, outcomes = _apply(mount, settings, wait)

    done = {each.correction for each in outcomes}
    notes = list(plan.withheld) + [
        f"{each.file} of {each.cgroup} may be the kubelet's lag, and has to be wrong for "
        f"{format_duration(each.patience)} first. Use --wait."
        for each in plan.corrections
        if each.patience and each not in done
    ]
    print_outcomes(outcomes, notes, _names(state), output, dry_run)
    sys.exit(any(each.result is Result.FAILED for each in outcomes))


def _look(mount: Mount, settings: Config) -> tuple[NodeState, Plan]:
    state = survey(settings)
    read_usages(mount, state, (path for path, each in state.cgroups.items() if each.place.pod_uid))
    return state, plan_corrections(audit(state, settings), state, settings)


def _apply(mount: Mount, settings: Config, wait: bool) -> tuple[NodeState, Plan, list[Outcome]]:
    journal = Journal(settings.state_dir)
    enforcer = Enforcer(mount, journal)
    outcomes: list[Outcome] = []
    give_up_at = time.monotonic() + SUM_PATIENCE + 4 * _LOOK_SECONDS
    while True:
        with journal.locked(wait=True):
            journal.reload()
            state, plan = _look(mount, settings)
            outcomes += enforcer.carry_out(plan, state)
            journal.compact(state.cgroups)
        pause = enforcer.due_at - time.monotonic()
        if not enforcer.rate_limited and not (wait and enforcer.due_at < give_up_at):
            return state, plan, outcomes
        time.sleep(min(max(pause, 0), _LOOK_SECONDS))


def _names(state: NodeState) -> dict[str, str]:
    names = {}
    for view in join_pods(state):
        pod = f"{view.pod.namespace}/{view.pod.name}"
        if view.cgroup:
            names[view.cgroup.path] = pod
        for name, cgroups in view.containers.items():
            names |= {
                each.path: f"{pod}/{name}" + " (inner)" * each.place.inner for each in cgroups
            }
    return names
