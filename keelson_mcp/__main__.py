"""The `keelson-mcp` command. It sends `stdio` to the shim before the CLI, or anything else, is imported."""

import sys


def main() -> None:
    from keelson_mcp.transports.stdio.selection import parse

    if sys.argv[1:2] == ["stdio"] and (selection := parse(sys.argv[2:])):
        from keelson_mcp.transports.stdio.shim import run

        run(selection)
    else:
        _run_command()


def _run_command() -> None:
    import atexit
    import gc

    # A command mostly imports, which makes no garbage. Collecting would take a fifth of its time.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    from keelson_mcp.cli.main import main as cli

    sys.exit(cli())


if __name__ == "__main__":
    main()
