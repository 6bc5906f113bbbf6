"""Fixtures and options of the guest scenarios. Many scenarios share one boot."""

import contextlib
import os
import secrets

import pytest

from harness import Guest, Memqos, Prometheus, QuickNode, RealNode, Unavailable, kube_assets
from harness.kernels import KERNELS
from harness.real_node import DEFAULT_VERSION
from harness.real_node import MEMORY_MIB as REAL_NODE_MIB

MARKERS = (
    "real(version, driver, config): needs the real node; the arguments go to RealNode",
    "quick(version, config, driver, limit, oom_policy): arguments for QuickNode",
    "kernel(*names): runs only on these kernels",
    "slow: runs only with --slow, as in `make test-all`",
    "soak: runs only with --soak",
)
MGLRU = "/sys/kernel/mm/lru_gen/enabled"
GUEST = pytest.StashKey[Guest]()


def pytest_addoption(parser):
    add = parser.getgroup("guest").addoption
    add("--guest", metavar="NAME", help="use a guest left by `python -m harness up`")
    add("--kernel", choices=KERNELS, default="6.1")
    add("--mglru", choices=("on", "off"), help="default: as the kernel was built")
    add("--cpus", type=int, default=1)
    add("--swap", action="store_true", help="give the guest 512 MiB of swap")
    add("--thp", action="store_true", help="always use transparent huge pages; default: never")
    add("--loader", choices=("auto", "bcc", "libbpf"))
    add("--probes", choices=("fentry", "kprobe"))
    add("--slow", action="store_true", help="also run the scenarios marked slow")
    add("--soak", type=float, metavar="MINUTES", help="also run the soak, for this long")


def pytest_configure(config):
    for marker in MARKERS:
        config.addinivalue_line("markers", marker)
    if config.option.guest:
        config.option.kernel = Guest.attach(config.option.guest).kernel


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    kept, dropped = [], []
    for item in items:
        if {"real_node", "bare_real_node"} & set(item.fixturenames):
            item.add_marker("real")
        only = item.get_closest_marker("kernel")
        if only and not set(only.args) <= set(KERNELS):
            raise pytest.UsageError(f"{item.nodeid} names a kernel that is not in {list(KERNELS)}.")
        wrong_kernel = only and config.option.kernel not in only.args
        too_slow = item.get_closest_marker("slow") and not config.option.slow
        too_long = item.get_closest_marker("soak") and not config.option.soak
        (dropped if wrong_kernel or too_slow or too_long else kept).append(item)
    config.hook.pytest_deselected(items=dropped)

    def node_needed(item):
        """Changing the node is slow, so scenarios that need the same one run together."""
        is_real = bool(item.get_closest_marker("real"))
        arguments = _arguments(item, "real" if is_real else "quick")
        version = arguments.pop("version", DEFAULT_VERSION)
        given = sorted((key, str(value)) for key, value in arguments.items() if value is not None)
        return is_real, version, given

    items[:] = sorted(kept, key=node_needed)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.failed and (guest := item.stash.get(GUEST, None)):
        report.sections.append(("guest console", guest.console()))
        report.sections.append(("guest journal", guest.journal()))
    return report


def _arguments(item, marker):
    """The keyword arguments of every such marker; the nearest one wins."""
    marks = reversed(list(item.iter_markers(marker)))
    return {key: value for mark in marks for key, value in mark.kwargs.items()}


@contextlib.contextmanager
def _skip_if_unavailable():
    try:
        yield
    except Unavailable as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(str(error))


class Guests:
    """One guest at a time. It is replaced if it has died, or if another size is needed."""

    def __init__(self, option):
        self.option, self.stack, self.memqos = option, contextlib.ExitStack(), None

    def get(self, memory_mib):
        option, guest = self.option, self.memqos and self.memqos.guest
        if guest and guest.alive() and (option.guest or guest.memory_mib == memory_mib):
            return guest
        self.stack.close()
        if option.guest:
            guest = self.stack.enter_context(Guest.attach(option.guest).in_use())
        else:
            swap = 512 if option.swap else 0
            guest = self.stack.enter_context(
                Guest(option.kernel, memory_mib, option.cpus, swap=swap)
            )
        guest.write(
            "/sys/kernel/mm/transparent_hugepage/enabled", "always" if option.thp else "never"
        )
        if option.mglru == "on" or (option.mglru and guest.exists(MGLRU)):
            guest.write(MGLRU, "y" if option.mglru == "on" else "n")
        keys = {"loader": option.loader, "probes": option.probes}
        self.memqos = Memqos(guest, **{key: value for key, value in keys.items() if value})
        self.installed = False
        return guest


@pytest.fixture(scope="session")
def guests(pytestconfig):
    guests = Guests(pytestconfig.option)
    with guests.stack:
        yield guests


@pytest.fixture
def guest(request, guests):
    real = request.node.get_closest_marker("real")
    with _skip_if_unavailable():
        if real:
            kube_assets.binaries_disk(
                _arguments(request.node, "real").get("version", DEFAULT_VERSION)
            )
        request.node.stash[GUEST] = guests.get(REAL_NODE_MIB if real else 1024)
    return request.node.stash[GUEST]


@pytest.fixture
def memqos(guest, guests):
    """Installed. It is running if the scenario uses `quick_node` or `real_node`."""
    if not guests.installed:
        guests.memqos.install()
        guests.installed = True
    return guests.memqos


def _for_one_scenario(node, guests):
    # The daemon may outlive a scenario, and a namespace keeps each one's series apart.
    node.namespace = f"test-{secrets.token_hex(3)}"
    guests.memqos.use(node)
    yield node
    if node.guest.alive():
        guests.memqos.stop_enforcing()
        node.clear()


@pytest.fixture
def bare_quick_node(request, guest, guests):
    """An empty quick node. memqos is neither installed nor started for it."""
    yield from _for_one_scenario(QuickNode(guest, **_arguments(request.node, "quick")), guests)


@pytest.fixture
def bare_real_node(request, guest, guests):
    """An empty real node. memqos is neither installed nor started for it."""
    yield from _for_one_scenario(RealNode(guest, **_arguments(request.node, "real")), guests)


@pytest.fixture
def quick_node(bare_quick_node, memqos):
    """An empty quick node, with memqos running on its default configuration."""
    memqos.ensure_running()
    return bare_quick_node


@pytest.fixture
def real_node(bare_real_node, memqos):
    """An empty real node, with memqos running on its default configuration."""
    memqos.ensure_running()
    return bare_real_node


@pytest.fixture
def prometheus(guest):
    with Prometheus(guest) as server:
        yield server
