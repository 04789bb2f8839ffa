"""The `keelson-mcp` command. It sends `stdio` to the shim before the CLI, or anything else, is imported."""

import sys


def main() -> None:
    match sys.argv[1:]:
        case ["stdio"]:
            only = None
        case ["stdio", "--only", id] if not id.startswith("-"):
            only = id
        case ["stdio", option] if option.startswith("--only="):
            only = option.removeprefix("--only=")
        case _:
            _run_command()

    from keelson_mcp.transports.stdio.shim import run

    run(only)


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
