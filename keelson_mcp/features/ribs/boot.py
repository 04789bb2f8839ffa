"""The entry point of a rib's process: `python -I -S boot.py VENV DATA SHARED`.

It runs on the host's interpreter. The venv does not record where keelson-mcp is installed, so keelson-mcp can
be upgraded or moved. `SHARED` maps the host's packages that the rib may import to their files.
"""

import json
import os
import site
import sys
from importlib.machinery import ModuleSpec
from importlib.util import spec_from_file_location
from pathlib import Path


class SharedPackageFinder:
    """Finds the named packages without exposing the others in their folder."""

    def __init__(self, files: dict[str, str]) -> None:
        self._files = files

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        return spec_from_file_location(name, self._files[name]) if name in self._files else None


def main() -> None:
    venv, data, shared = Path(sys.argv[1]), Path(sys.argv[2]), json.loads(sys.argv[3])
    # Move the protocol to its own descriptors before any rib code runs. A .pth file counts as rib code.
    requests, replies = os.dup(0), os.dup(1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)

    sys.meta_path.insert(0, SharedPackageFinder({"keelson_mcp": shared.pop("keelson_mcp")}))
    sys.meta_path.append(SharedPackageFinder(shared))
    sys.prefix = sys.exec_prefix = str(venv)
    sys.executable = str(venv / "bin/python")
    os.environ["PATH"] = f"{venv}/bin:{os.environ['PATH']}"
    for packages in venv.glob("lib/*/site-packages"):
        site.addsitedir(str(packages))

    from keelson_mcp.features.ribs.runner import run

    run(requests, replies, data)


if __name__ == "__main__":
    main()
