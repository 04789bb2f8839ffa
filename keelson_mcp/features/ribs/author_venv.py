"""Builds the venv in which an author tests a rib. It needs no host, and nothing in it is confined."""

import os
import site
import subprocess
import sys
import tomllib
from collections.abc import Sequence
from pathlib import Path

from uv import find_uv_bin

from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.features.ribs.build import INPUT_OPTIONS, prepare
from keelson_mcp.features.ribs.launcher import PYTHON, boot_command, interpreter
from keelson_mcp.features.ribs.sources import PackageSource


def create(package: Path, scratch: Path) -> Path:
    """Install the rib as `rib add` would, then add pytest, its `dev` group and the host's packages."""
    venv, uv = scratch / "venv", find_uv_bin()
    install = (uv, "pip", "install", "--quiet", "--python=venv/bin/python", *INPUT_OPTIONS)

    def run(argv: Sequence[str], code: str, problem: str, remedy: str = "") -> None:
        done = subprocess.run(argv, cwd=scratch, input=b"", capture_output=True, check=False)
        if done.returncode:
            detail = done.stderr.decode(errors="replace").strip()
            raise Refusal(code, f"{package} {problem}:\n{detail}\n", remedy or "Correct that, and try again.")

    requirement = prepare(PackageSource(str(package), path=package), scratch)
    failed = "build_failed", "could not be installed"
    run((uv, "venv", "--quiet", "--no-project", f"--python={interpreter()}", "venv"), *failed)
    run((*install, "--", requirement), *failed)
    # Tests can import all of the host's packages, which would hide a dependency that is not declared.
    remedy = "Once installed, a rib can import only what its `dependencies` list."
    run(boot_command(venv, scratch), "bad_rib", "was built, but could not be loaded", remedy)
    dev = [f"--group={package}/pyproject.toml:dev"] if _has_dev_group(package) else []
    run((*install, *dev, "--", requirement, "pytest"), "build_failed", "has tests that could not be set up")
    _share_host_packages(venv)
    return venv


def _has_dev_group(package: Path) -> bool:
    file = package / "pyproject.toml"
    return file.is_file() and "dev" in tomllib.loads(file.read_text("utf-8")).get("dependency-groups", {})


def _share_host_packages(venv: Path) -> None:
    """`trial` runs a whole host. Its packages come after the venv's, so the rib's versions are used."""
    folders = [f for f in sys.path if f in (*site.getsitepackages(), site.getusersitepackages())]
    lines = (f"import site; site.addsitedir({os.path.abspath(folder)!a})\n" for folder in folders)
    (venv / f"lib/python{PYTHON}/site-packages/keelson-host.pth").write_text("".join(lines), "ascii")
