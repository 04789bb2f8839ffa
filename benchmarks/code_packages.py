"""Published packages, each laid out as its developer's checkout would be."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

from benchmarks.contenders import PEERS

NODE_MODULES = PEERS / "code-npm" / "node_modules"
TSCONFIG = {
    "compilerOptions": {
        "strict": True,
        "noEmit": True,
        "skipLibCheck": True,
        "target": "esnext",
        "module": "esnext",
        "moduleResolution": "bundler",
        "lib": ["esnext", "dom", "dom.iterable", "dom.asynciterable"],
        "types": [],
    }
}


def python_package(name: str, project: Path) -> None:
    """The whole source distribution, with its tests and its own config, and a `.venv`."""
    [source] = (PEERS / "code-sources").glob(f"{name}-*/")
    shutil.copytree(source, project, dirs_exist_ok=True)
    shutil.copytree(PEERS / "code-venv", project / ".venv", symlinks=True)
    _make_repository(project)


def failing_tests(project: Path) -> set[str]:
    command = [project / ".venv/bin/python", "-m", "pytest", "-q", "--tb=no", "-pno:cacheprovider"]
    done = subprocess.run(
        [*command, "--continue-on-collection-errors"],
        cwd=project,
        env={
            "PATH": os.environ["PATH"],
            "HOME": str(project.parent),
            "PYTHONPATH": "src",
            "PYTHONDONTWRITEBYTECODE": "1",
        },
        capture_output=True,
        text=True,
    )
    if " passed" not in done.stdout:
        return {"all of them"}
    return set(re.findall(r"(?m)^(?:FAILED|ERROR) (\S+)", done.stdout))


def typescript_package(name: str, compiler: int, project: Path) -> None:
    """The source as the package's source maps hold it, or else its `src`. Neither has tests."""
    package = NODE_MODULES / name
    if (package / "src").is_dir():
        shutil.copytree(package / "src", project / "src", ignore=shutil.ignore_patterns("*.json", "*.js"))
    else:
        for path in package.rglob("*.js.map"):
            mapping = json.loads(path.read_bytes())
            for source, text in zip(mapping["sources"], mapping["sourcesContent"], strict=True):
                target = project / (path.parent / source).resolve().relative_to(package.resolve())
                target.parent.mkdir(parents=True, exist_ok=True)
                target.write_text(text, encoding="utf-8")
    (project / "tsconfig.json").write_text(json.dumps(TSCONFIG))
    (project / "package.json").write_text(json.dumps({"name": name, "type": "module"}))
    installed = PEERS / f"code-typescript-{compiler}" / "node_modules"
    shutil.copytree(installed, project / "node_modules", symlinks=True)
    _make_repository(project)


def _make_repository(project: Path) -> None:
    (project / ".gitignore").write_text(".venv/\nnode_modules/\n")
    subprocess.run(["git", "init", "--quiet"], cwd=project, check=True)
