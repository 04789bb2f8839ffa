"""`rib new`: write a rib package that installs and passes its test unchanged."""

import shlex
from pathlib import Path
from string import Template
from typing import Annotated

import typer

from keelson_mcp.cli.output import emit, say
from keelson_mcp.contract.refusal import Refusal


def new(
    id: Annotated[str, typer.Argument(help="Lowercase letters and digits, separated by '-'.")],
    folder: Annotated[Path | None, typer.Argument(help="By default ./keelson-rib-ID.")] = None,
) -> None:
    """Create a rib package with one tool and a test."""
    from keelson_mcp.contract.rib import Rib
    from keelson_mcp.settings.base import check_id

    try:
        Rib(check_id(id)).manifest().check()
    except (ValueError, Refusal) as error:
        raise Refusal("bad_arguments", str(error)) from None
    root = (folder or Path(f"keelson-rib-{id}")).absolute()
    if root.exists() and any(root.iterdir()):
        raise Refusal("folder_exists", f"{root} is not empty.", "Name another folder after the id.")
    package = f"keelson_rib_{id.replace('-', '_')}"
    values = {"id": id, "package": package, "title": id.replace("-", " ").capitalize()}
    targets = {
        "pyproject.toml": "pyproject.toml",
        "rib.py": f"{package}/__init__.py",
        "test_rib.py": "tests/test_rib.py",
    }
    for template, target in targets.items():
        text = (Path(__file__).with_name("scaffold") / f"{template}.in").read_text("utf-8")
        (root / target).parent.mkdir(parents=True, exist_ok=True)
        (root / target).write_text(Template(text).substitute(values), "utf-8")
    (root / "tests" / "__init__.py").touch()

    def render() -> None:
        say(f"Wrote {root}. Next:\n\n  cd {shlex.quote(str(root))}")
        say("  keelson-mcp rib test\n  keelson-mcp rib add .")

    emit({"id": id, "path": str(root)}, render)
