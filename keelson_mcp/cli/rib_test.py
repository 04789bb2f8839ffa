"""`rib test`: run a rib's tests with pytest, in a venv that has the rib's dependencies."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from keelson_mcp.cli.output import as_json, emit
from keelson_mcp.contract.refusal import Refusal


def test(
    arguments: Annotated[
        list[str] | None, typer.Argument(metavar="[FOLDER] [PYTEST-ARGS]", help="By default, this folder.")
    ] = None,
) -> None:
    """Run a rib's tests.

    pytest runs them in a new venv with the rib's dependencies, unconfined, as you.
    """
    from keelson_mcp.features.ribs import author_venv

    folder, arguments = _package(arguments or [])
    with tempfile.TemporaryDirectory(prefix="keelson-rib-test-") as scratch:
        venv = author_venv.create(folder, Path(scratch))
        path = os.pathsep.join([str(venv / "bin"), *os.get_exec_path()])
        status = subprocess.call(
            [venv / "bin/python", "-m", "pytest", *arguments],
            cwd=folder,
            env=os.environ | {"PATH": path, "VIRTUAL_ENV": str(venv)},
            stdout=sys.stderr if as_json.get() else None,
        )
    if status:
        raise Refusal("tests_failed", f"The tests in {folder} did not pass: pytest exited with {status}.")
    emit({"path": str(folder)}, lambda: None)


def _package(arguments: list[str]) -> tuple[Path, list[str]]:
    """The first argument names the package if it is one. Any other is pytest's."""
    for folder, rest in (*((first, arguments[1:]) for first in arguments[:1]), (".", arguments)):
        if any(os.path.isfile(Path(folder, name)) for name in ("pyproject.toml", "setup.py")):
            return Path(os.path.abspath(folder)), rest
    remedy = "Run it in a rib's folder, or name that folder first. `keelson-mcp rib new ID` makes one."
    raise Refusal("bad_arguments", "There is no pyproject.toml to test.", remedy)
