"""Programs that some tests need and a machine may lack."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

CACHE = Path(__file__).resolve().parents[2] / ".cache"
NODE_MODULES = CACHE / "npm" / "node_modules"


def program(name):
    """The path of a program in the venv or on PATH."""
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    return shutil.which(name, path=path) or pytest.skip(f"{name} is not on PATH")


def node(major):
    """The path of a Node of at least this version: the one that `scripts/install` fetched, or PATH's."""
    path = shutil.which("node", path=CACHE / "node" / "bin") or program("node")
    version = subprocess.check_output([path, "--print", "process.versions.node"], text=True).strip()
    if int(version.partition(".")[0]) < major:
        pytest.skip(f"Node is {version}, not {major} or newer: get that, or micromamba")
    return path


def npm_program(name):
    """The path of a program pinned in `tests/package.json`. The machine's own copy is never used."""
    program("node")
    path = NODE_MODULES / ".bin" / name
    return (
        str(path)
        if path.exists()
        else pytest.skip(f"{name} is not installed: get npm, then run scripts/test")
    )


def typescript(package, folder):
    """Put the commands of `typescript` (5) or `typescript-7` in a folder. In `.bin` they would clash."""
    npm_program("tsc")
    folder.mkdir(parents=True)
    for command in (NODE_MODULES / package / "bin").iterdir():
        (folder / command.name).symlink_to(command)
    return folder


def gopls():
    """The folder of the gopls that `scripts/install` fetched, with its Go, or else that of PATH's."""
    return Path(shutil.which("gopls", path=CACHE / "gopls" / "bin") or program("gopls")).parent


def rust_analyzer():
    """rustup has a command of that name even if the server is not installed."""
    program("cargo")
    if subprocess.run([program("rust-analyzer"), "--version"], capture_output=True).returncode:
        pytest.skip("rust-analyzer is not installed")


def rust_src():
    """The variables with which the standard library's source is found: the toolchain's, or else Debian's."""
    library = "lib/rustlib/src/rust/library"
    sysroot = subprocess.check_output([program("rustc"), "--print", "sysroot"], text=True).strip()
    if Path(sysroot, library).exists():
        return {}
    if not Path("/usr", library).exists():
        pytest.skip("rust-src is not installed")
    return {"RUST_SRC_PATH": f"/usr/{library}"}


def everything(**settings):
    """An entry for the protocol's reference server, as a user would write it."""
    return {"command": npm_program("mcp-server-everything"), **settings}
