"""What a wheel holds. `scripts/check-install` installs and uses one."""

import subprocess
import sys
from pathlib import Path
from zipfile import ZipFile

ROOT = Path(__file__).parents[1]
DATA = (
    "py.typed",
    "cli/scaffold/*.in",
    "features/servers/proposals/recipes.toml",
    "features/models/pi/extension.js",
    "viewer/static/*",
    "features/workflows/starters/*.yaml",
)


def test_a_wheel_holds_the_code_its_data_and_the_manual_and_nothing_else(tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", tmp_path]
    subprocess.run(build, cwd=ROOT, check=True)
    (path,) = tmp_path.glob("*.whl")
    with ZipFile(path) as wheel:
        held = {name for name in wheel.namelist() if ".dist-info/" not in name}

    wanted = {f"keelson_mcp/features/discovery/pages/{page.name}" for page in ROOT.glob("docs/*.md")}
    wanted.add("keelson_mcp/features/discovery/pages/viewer.png")
    for pattern in ("**/*.py", *DATA):
        files = list((ROOT / "keelson_mcp").glob(pattern))
        assert files, pattern
        wanted |= {file.relative_to(ROOT).as_posix() for file in files}
    assert held == wanted
