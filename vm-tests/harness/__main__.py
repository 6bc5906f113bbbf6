"""Keep a guest running between commands: `python -m harness --help`, from vm-tests/."""

import argparse
import sys
from pathlib import Path

from . import Guest, HarnessError
from .kernels import KERNELS


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m harness")
    commands = parser.add_subparsers(dest="command", required=True)
    for command in "up", "run", "put", "pause", "console", "down":
        commands.add_parser(command).add_argument("name")
    commands.choices["up"].add_argument("--kernel", choices=KERNELS, default="6.1")
    commands.choices["up"].add_argument("--memory", type=int, default=1024)
    commands.choices["run"].add_argument("shell")
    commands.choices["run"].add_argument("--timeout", type=float, default=300)
    commands.choices["put"].add_argument("source", type=Path)
    commands.choices["put"].add_argument("target")
    args = parser.parse_args()
    if args.command == "up":
        Guest(args.kernel, args.memory, name=args.name).start()
        return 0
    if args.command == "down":
        Guest(name=args.name).stop()
        return 0
    guest = Guest.attach(args.name)
    guest.resume()
    if args.command == "run":
        result = guest.run(args.shell, check=False, timeout=args.timeout)
        sys.stdout.write(result.stdout)
        sys.stderr.write(result.stderr)
        return result.returncode
    if args.command == "put":
        guest.write(args.target, args.source.read_bytes(), args.source.stat().st_mode & 0o777)
    if args.command == "pause":
        guest.pause()
    if args.command == "console":
        print(guest.console())
    return 0


try:
    sys.exit(main())
except HarnessError as error:
    sys.exit("\n".join([str(error), *getattr(error, "__notes__", [])]))
