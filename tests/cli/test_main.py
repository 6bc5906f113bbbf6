import os
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from memqos import __version__
from memqos.cli.main import cli

DATA = Path(__file__).parents[1] / "data/plan"
PLAN = (
    *("plan", "-f", DATA / "shop.yaml", "--kubelet-config", DATA / "kubelet.yaml"),
    *("--kubelet-version", "1.37", "--capacity", "16Gi"),
)


def test_version():
    assert CliRunner().invoke(cli, ["--version"]).output == f"memqos {__version__}\n"


def test_only_commands_can_be_run():
    result = CliRunner().invoke(cli, ["output"])
    assert (result.exit_code, "No such command" in result.output) == (2, True)


def test_completion():
    words = {"_MEMQOS_COMPLETE": "bash_complete", "COMP_WORDS": "memqos pl", "COMP_CWORD": "1"}
    assert CliRunner().invoke(cli, env=words).output == "plain,plan\n"


def test_an_offline_json_plan_imports_little():
    program = (
        "import sys; from memqos.cli.main import cli; cli(standalone_mode=False); "
        "print({'rich', 'urllib3', 'memqos.cli.check'} & set(sys.modules))"
    )
    output = subprocess.check_output([sys.executable, "-c", program, *PLAN, "-o", "json"])
    assert output.endswith(b"}\nset()\n")


@pytest.mark.parametrize("output", ["text", "json"])
def test_a_closed_pipe_is_silent_and_is_no_verdict(output):
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-c", "from memqos.cli.main import cli; cli()", *PLAN, "-o", output]
    result = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE, check=False)
    os.close(writer)
    assert (result.returncode, result.stderr) == (141, b"")
