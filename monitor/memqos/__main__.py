"""The entry point."""

import sys


def main() -> None:
    # The usual way to start the daemon skips the command-line library and a second interpreter.
    if sys.argv[1:] == ["run"]:
        from memqos.daemon import serve

        serve(None)
    else:
        from memqos.cli.main import cli

        cli(prog_name="memqos")


if __name__ == "__main__":
    main()
