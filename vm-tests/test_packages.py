"""The .deb, the wheel and a git URL, each in a guest that has never had memqos."""

import json
import sys
import tomllib
from concurrent.futures import ThreadPoolExecutor

import pytest
import yaml

from harness import MIB, PROJECT, Prometheus, Resources, image, wait_until, wheel
from harness import prometheus as server_files
from harness.cache import cached, digest, host
from harness.kube_assets import NODE_IP
from harness.memqos import CONFIG
from packaged import (
    API_ADDRESS,
    INCIDENTS,
    KUBERNETES,
    SERVICE_ACCOUNT,
    add_victim,
    assert_nothing_is_left,
    assert_traced_once,
    cluster_authority,
    deb,
    guest_of_its_own,  # noqa: F401
    install_deb,
    loaded_programs,
    make_certificates,
    node_info,
    overrun,
)

pytestmark = pytest.mark.slow

HOLD_THE_START = """\
[Service]
ExecStartPre=/bin/sh -c 'while [ -e /run/hold ]; do sleep 0.2; done'
"""


def configure(node, **keys):
    node.guest.write(CONFIG, yaml.safe_dump(node.memqos_config() | keys))


def show(guest, unit, name):
    return guest.run(f"systemctl show -P {name} {unit}").stdout.strip()


def ring_id(guest):
    return json.loads(guest.run("bpftool -j map show pinned /sys/fs/bpf/memqos/kills").stdout)["id"]


def next_release(folder):
    """The same package with a later version, and BPF source that must be loaded anew."""
    tree = folder / "tree"
    host("dpkg-deb", "--raw-extract", deb(), tree)
    host("sed", "-i", "/^Version:/s/$/+next/", tree / "DEBIAN/control")
    (source,) = tree.glob("**/memqos.bpf.c")
    source.write_text(source.read_text() + "\n")
    host("dpkg-deb", "--root-owner-group", "-Znone", "--build", tree, folder / "next.deb")
    return folder / "next.deb"


def test_deb_installs_traces_upgrades_and_is_removed(bare_quick_node, guest, tmp_path):
    node = bare_quick_node
    before, unpacked, down, after = (
        add_victim(node, name) for name in ("before", "unpacked", "down", "after")
    )
    database = node.add_pod("db", {"app": Resources("64Mi", "128Mi")})["app"]
    database.write("memory.low", 0)
    configure(node)

    install_deb(guest)
    assert node_info(guest).items() >= {"mode": "observe", "loader": "libbpf"}.items()
    assert show(guest, "memqos", "UnitFileState") == "enabled"
    overrun(before)
    assert_traced_once(guest, before)
    assert database.value("memory.low") == 0

    configure(node, mode="enforce")
    guest.write_units({"memqos.service.d/hold.conf": HOLD_THE_START})
    guest.run("systemctl restart memqos")
    wait_until(lambda: database.value("memory.low") == 64 * MIB, 180, "the correction")

    settings, programs, ring = guest.read(CONFIG), loaded_programs(guest), ring_id(guest)
    guest.write("/tmp/next.deb", next_release(tmp_path).read_bytes())
    guest.run("dpkg --unpack /tmp/next.deb", timeout=600)
    overrun(unpacked)
    guest.write("/run/hold", "")
    with ThreadPoolExecutor() as pool:
        upgrade = pool.submit(guest.run, "dpkg --configure memqos", timeout=600)
        wait_until(lambda: show(guest, "memqos", "SubState") == "start-pre", 300, "the restart")
        overrun(down)
        guest.run("rm /run/hold")
        assert "memqos:" not in upgrade.result().stderr
    assert node_info(guest)["mode"] == "enforce"
    overrun(after)
    for pod in after, down, unpacked, before:
        assert_traced_once(guest, pod)
    assert ring_id(guest) == ring
    assert len(loaded_programs(guest)) == len(programs) > 0
    assert not loaded_programs(guest) & programs
    assert guest.read(CONFIG) == settings
    assert database.value("memory.low") == 64 * MIB

    # Not even a configuration that cannot be read keeps the corrections in place.
    guest.write(CONFIG, "mode: [")
    guest.run("dpkg --remove memqos", timeout=600)
    assert database.value("memory.low") == 0
    assert show(guest, "memqos", "MainPID") == "0"
    assert_nothing_is_left(guest)
    assert not guest.exists("/usr/lib/memqos")
    assert guest.exists(INCIDENTS)
    assert guest.exists(CONFIG)

    guest.run("dpkg --purge memqos", timeout=600)
    assert not guest.exists("/var/lib/memqos")
    assert not guest.exists("/etc/memqos")
    assert not guest.run("find /etc/systemd -name memqos.service").stdout


def offline_index():
    """A disk with git, and with the wheels that pip would fetch. The guest has no network."""
    project = tomllib.loads((PROJECT / "pyproject.toml").read_text())
    required = project["project"]["dependencies"] + project["build-system"]["requires"]

    def make(out):
        host(
            *(sys.executable, "-m", "pip", "download", "--dest", out / "tree/wheels"),
            *("--python-version=3.13", "--only-binary=:all:", *required),
            *(f"--platform=manylinux{tag}_x86_64" for tag in ("2014", "_2_28", "_2_34")),
        )
        host(
            *("mmdebstrap", "--mode=chrootless", "--variant=extract", "--skip=check/chrootless"),
            *("--keyring=/usr/share/keyrings/debian-archive-keyring.gpg", "--include=git"),
            *(image.SUITE, out / "tree/git", (image.base() / "mirror").read_text()),
        )
        image.pack(out / "tree")

    return cached("offline-index", digest(required, image.base().name), make) / "disk.img"


def test_wheel_and_git_url_install_outside_the_checkout(bare_quick_node, guest, tmp_path):
    configure(bare_quick_node)
    guest.mount(offline_index(), "/mnt/index")
    guest.run(
        """set -e
        ln -s /mnt/index/git/usr/bin/git* /usr/local/bin
        ln -s /mnt/index/git/usr/lib/git-core /usr/lib
        python3 -m venv /opt/memqos""",
        timeout=900,
    )
    built = wheel.build()
    guest.write(f"/tmp/{built.name}", built.read_bytes())
    # pip asks for a partial clone, and git recurses for ever on a shallow source that refuses.
    served = ("--bare", "--config=uploadpack.allowFilter=true")
    host("git", "clone", *served, PROJECT.as_uri(), tmp_path / "memqos.git")
    host("tar", "-C", tmp_path, "-cf", tmp_path / "git.tar", "memqos.git")
    guest.write("/tmp/git.tar", (tmp_path / "git.tar").read_bytes())
    guest.run("tar -C /srv --no-same-owner -xf /tmp/git.tar")

    # The guest has no clang, so the wheel that it builds from git has no BPF object.
    for source, loader in (f"/tmp/{built.name}", "libbpf"), ("git+file:///srv/memqos.git", "bcc"):
        victim = add_victim(bare_quick_node, loader)
        guest.run(
            f"""set -e
            export PIP_NO_INDEX=1 PIP_FIND_LINKS=/mnt/index/wheels
            /opt/memqos/bin/pip install --no-compile {source}
            /opt/memqos/bin/memqos install-units
            systemctl enable --now memqos""",
            timeout=1200,
        )
        assert node_info(guest)["loader"] == loader
        overrun(victim)
        assert_traced_once(guest, victim)
        guest.run(
            """set -e
            systemctl disable --now memqos memqos-bpf
            /opt/memqos/bin/memqos undo
            rm /etc/systemd/system/memqos*
            /opt/memqos/bin/pip uninstall --yes memqos""",
            timeout=600,
        )
        assert_nothing_is_left(guest)


def give_prometheus_a_service_account(node):
    """What its pod would have: a token that can only list and watch nodes."""
    name, rbac = {"name": "prometheus"}, "/apis/rbac.authorization.k8s.io/v1"
    accounts = "/api/v1/namespaces/default/serviceaccounts"
    node.api("POST", accounts, {"metadata": name})
    rules = [{"apiGroups": [""], "resources": ["nodes"], "verbs": ["list", "watch"]}]
    node.api("POST", f"{rbac}/clusterroles", {"metadata": name, "rules": rules})
    subject = {"kind": "ServiceAccount", "namespace": "default"} | name
    binding = {"metadata": name, "roleRef": {"kind": "ClusterRole"} | name, "subjects": [subject]}
    node.api("POST", f"{rbac}/clusterrolebindings", binding)
    issued = node.api("POST", f"{accounts}/prometheus/token", {"spec": {}})
    node.guest.write(f"{SERVICE_ACCOUNT}/token", issued["status"]["token"])
    node.guest.write(f"{SERVICE_ACCOUNT}/ca.crt", cluster_authority(node.guest))


def test_a_cluster_prometheus_scrapes_the_units(bare_real_node, guest):
    certificates, scraper = make_certificates(guest), "/etc/prometheus/secrets/memqos-scraper"
    guest.write(CONFIG, (KUBERNETES / "scrape-units/config.yaml").read_text())
    guest.run(
        f"""set -e
        mkdir -p {scraper} /etc/memqos/tls
        cp {certificates}/scraper/* {scraper}
        cp {certificates}/server/* /etc/memqos/tls"""
    )
    install_deb(guest)

    give_prometheus_a_service_account(bare_real_node)
    folder = server_files.DIRECTORY
    guest.write(f"{folder}/memqos.yaml", (KUBERNETES / "scrape-units/prometheus.yaml").read_text())
    settings = {"global": {"scrape_interval": "5s"}, "scrape_config_files": ["memqos.yaml"]}
    guest.write(f"{folder}/config.yaml", yaml.safe_dump(settings))
    environment = " ".join(f"{name}={value}" for name, value in API_ADDRESS.items())
    in_cluster = {"prometheus.service.d/cluster.conf": f"[Service]\nEnvironment={environment}\n"}
    guest.write_units(server_files.UNITS | in_cluster)
    guest.run("systemctl start prometheus")
    prometheus = Prometheus(guest)

    victim = add_victim(bare_real_node, "victim")
    up = 'up{job="memqos", node="node"} == 1'
    wait_until(lambda: prometheus.query(up), 300, "a scrape")
    (target,) = prometheus.api("targets")["activeTargets"]
    assert target["scrapeUrl"] == f"https://{NODE_IP}:22570/metrics"
    overrun(victim)
    killed = f'memqos_oom_kills_total{{node="node", namespace="{victim.namespace}", pod="victim"}}'
    wait_until(lambda: prometheus.query(f"{killed} == 1"), 120, "the kill to be scraped")

    def is_served(credential):
        where = f"--resolve memqos:22570:{NODE_IP} https://memqos:22570/metrics"
        own = f"--cert {credential}.crt --key {credential}.key" if credential else ""
        return "memqos_" in guest.run(f"curl --cacert {scraper}/ca.crt {own} {where}", False).stdout

    assert is_served(f"{scraper}/scraper")
    assert not is_served(None)
    assert not is_served("/etc/memqos/tls/server")
