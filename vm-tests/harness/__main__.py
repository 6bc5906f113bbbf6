"""Keep a guest running between commands. Run it from vm-tests/."""

import argparse
import sys
from pathlib import Path

from . import Guest, HarnessError, Memqos, QuickNode, RealNode, real_node
from .kernels import KERNELS

COMMANDS = {
    "up": "boot a guest with a quick node, or a real one, and leave it running",
    "run": "run a shell script in it",
    "put": "copy a file into it",
    "install": "install the checkout's wheel and units in it",
    "pause": "freeze it until its next use",
    "console": "print the end of its console",
    "down": "end it",
}


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m harness", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    for command, summary in COMMANDS.items():
        commands.add_parser(command, help=summary).add_argument("name")
    up, run, put, install = (commands.choices[name] for name in ("up", "run", "put", "install"))
    up.add_argument("--kernel", choices=KERNELS, default="6.1")
    up.add_argument("--memory", type=int, metavar="MIB")
    up.add_argument("--cpus", type=int, default=1)
    up.add_argument("--swap", type=int, default=0, metavar="MIB")
    up.add_argument("--real", nargs="?", const=real_node.DEFAULT_VERSION, metavar="VERSION")
    run.add_argument("shell")
    run.add_argument("--timeout", type=float, default=300)
    put.add_argument("source", type=Path)
    put.add_argument("target")
    install.add_argument("--no-units", action="store_true")
    return parser.parse_args()


def use(guest: Guest, args: argparse.Namespace) -> int:
    match args.command:
        case "up" if args.real:
            RealNode(guest, args.real)
        case "up":
            Memqos(guest, QuickNode(guest)).configure()
        case "run":
            result = guest.run(args.shell, check=False, timeout=args.timeout)
            sys.stdout.write(result.stdout)
            sys.stderr.write(result.stderr)
            return result.returncode
        case "put":
            guest.write(args.target, args.source.read_bytes(), args.source.stat().st_mode & 0o777)
        case "install":
            Memqos(guest).install(units=not args.no_units)
    return 0


def main() -> int:
    args = parse()
    if args.command == "up":
        memory = args.memory or (real_node.MEMORY_MIB if args.real else 1024)
        Guest(args.kernel, memory, args.cpus, swap=args.swap, name=args.name).start()
    match args.command:
        case "down":
            Guest(name=args.name).stop()
        case "console":
            print(Guest(name=args.name).console())
        case "pause":
            Guest.attach(args.name).pause()
        case _:
            with Guest.attach(args.name).in_use() as guest:
                return use(guest, args)
    return 0


try:
    sys.exit(main())
except HarnessError as error:
    sys.exit("\n".join([str(error), *getattr(error, "__notes__", [])]))
