"""The `memqos` command. Each subcommand's module is imported only when it is needed."""

import importlib
import importlib.util
from typing import Any

import click

from memqos import __version__
from memqos.errors import MemqosError
from memqos.units import printable

COMMANDS = (
    *("run", "check", "plan", "explain", "top", "events"),
    *("apply", "undo", "snapshot", "detach", "doctor", "install-units"),
)
HIDDEN_COMMANDS = ("attach",)


class _Failure(click.ClickException):
    exit_code = 2


def _module(name: str) -> str | None:
    module = f"memqos.cli.{name.replace('-', '_')}"
    return module if importlib.util.find_spec(module) else None


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return [name for name in COMMANDS if _module(name)]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS + HIDDEN_COMMANDS or not (module := _module(cmd_name)):
            return None
        command: click.Command = importlib.import_module(module).command
        command.name = cmd_name
        return command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except MemqosError as error:
            lines = f"{error.problem}\n{error.remedy}".strip().split("\n")
            raise _Failure("\n".join(map(printable, lines))) from error
        except BrokenPipeError:
            # click would exit with 1, which here means that something was found.
            from memqos.cli.output import leave_broken_pipe

            leave_broken_pipe()


@click.group(
    "memqos",
    cls=_LazyGroup,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    epilog='Shell completion: eval "$(_MEMQOS_COMPLETE=bash_source memqos)" (or zsh_source).',
)
@click.version_option(__version__, prog_name="memqos", message="%(prog)s %(version)s")
def cli() -> None:
    """Check that a Kubernetes node keeps its Memory QoS promises, and correct it."""
