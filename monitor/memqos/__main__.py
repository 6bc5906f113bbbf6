"""The entry point."""

from memqos.cli.main import cli


def main() -> None:
    cli(prog_name="memqos")


if __name__ == "__main__":
    main()
