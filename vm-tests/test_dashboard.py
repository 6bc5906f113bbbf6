"""The dashboard and the rules, against a real Prometheus that scraped the demo."""

import json
import re

import pytest

from demo import LIMIT, tell
from harness import MIB, PROJECT, Resources, wait_until, workloads
from observe import CORRECTIONS, OOM_KILLS, await_known, uses_mglru

DASHBOARD = json.loads((PROJECT / "deploy/grafana/memqos.json").read_text())
VARIABLES = [each for each in DASHBOARD["templating"]["list"] if each["type"] == "query"]
QUERIES = {
    f"{panel['id']}{target['refId']} {panel['title']}": target
    for panel in DASHBOARD["panels"]
    for target in panel.get("targets", ())
}
RANGE_SECONDS = 3600
BUILT_IN = {"__range": f"{RANGE_SECONDS}s", "__rate_interval": "1m"}


def substitute(query, choice):
    return re.sub(r"\$(\w+)", lambda match: choice[match[1]], query)


def options(prometheus, variable, choice):
    selector, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
    values = prometheus.api(f"label/{label}/values", **{"match[]": substitute(selector, choice)})
    return [*values, variable["allValue"]] if variable.get("includeAll") else values


def all_choices(prometheus):
    """Every way to set the variables from the options that their own queries give."""
    choices = [BUILT_IN]
    for variable in VARIABLES:
        choices = [
            choice | {variable["name"]: value}
            for choice in choices
            for value in options(prometheus, variable, choice)
        ]
    return choices


def has_data(prometheus, target, choices):
    """A table needs a row, and a graph a point above zero, for some choice of the variables."""
    now = float(prometheus.api("query", query="time()")["result"][1])
    for query in dict.fromkeys(substitute(target["expr"], choice) for choice in choices):
        if target.get("instant"):
            if prometheus.query(query):
                return True
            continue
        span = {"start": now - RANGE_SECONDS, "end": now, "step": 15}
        series = prometheus.api("query_range", query=query, **span)["result"]
        if any(float(value) > 0 for one in series for _, value in one["values"]):
            return True
    return False


def add_what_the_demo_lacks(node, memqos, prometheus):
    """A kill, a stuck container, thrashing, and enforcement."""
    killed = node.add_pod("killed", {"app": Resources("16Mi", "32Mi")})
    stuck = node.add_pod("stuck", {"app": Resources("16Mi", "64Mi", memory_high=32 * MIB)})
    thrashing = node.add_pod("thrashing", {"app": Resources("16Mi", "32Mi")})
    await_known(memqos, killed, stuck, thrashing)

    def await_series(selector):
        wait_until(lambda: prometheus.query(f"{selector} > 0"), 120, selector)

    killed["app"].run(workloads.touch_anonymous(64), check=False)
    thrashing["app"].spawn(workloads.loop_over_file(40))
    stuck["app"].spawn(workloads.touch_anonymous(56))
    await_series('memqos_stuck{reason="throttled"}')
    await_series('memqos_refaulted_bytes_total{pod="thrashing"}')
    await_series(OOM_KILLS)
    thrashing["app"].kill()

    # No kubelet would have set that memory.high, so enforcing lifts it.
    memqos.configure(mode="enforce")
    memqos.restart()
    await_series(CORRECTIONS)


@pytest.mark.kernel("6.18")
@pytest.mark.quick(limit=LIMIT)
def test_every_query_has_data(guest, quick_node, memqos, prometheus):
    if not uses_mglru(guest):
        pytest.skip("the demo needs MGLRU")
    tell(guest, quick_node, memqos)

    def paged_for():
        pages = (each["labels"] for each in prometheus.firing("MemQoSUnexpectedGuaranteedReclaim"))
        return [page["pod"] for page in pages if page["namespace"] == quick_node.namespace]

    assert wait_until(paged_for) == ["db"]
    add_what_the_demo_lacks(quick_node, memqos, prometheus)

    empty = dict(QUERIES)

    def all_have_data():
        choices = all_choices(prometheus)
        for name, target in list(empty.items()):
            if has_data(prometheus, target, choices):
                del empty[name]
        return not empty

    try:
        wait_until(all_have_data, 60, "data for every query")
    except Exception as error:
        error.add_note(f"Without data: {list(empty)}")
        raise

    rules = [rule for group in prometheus.api("rules")["groups"] for rule in group["rules"]]
    assert {rule["health"] for rule in rules} == {"ok"}
    (kill,) = [a for a in prometheus.firing("MemQoSOOMKill") if a["labels"]["pod"] == "killed"]
    assert f"`memqos explain {quick_node.namespace}/killed`" in kill["annotations"]["description"]
    (breach,) = prometheus.firing("MemQoSKernelBreach")
    assert re.search(r"`memqos explain \S+/\S+`", breach["annotations"]["description"])
