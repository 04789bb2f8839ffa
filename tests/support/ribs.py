"""Ribs' packages for tests. Each holds its own build backend, so that building one needs no index."""

import shutil
import textwrap

PYPROJECT = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'
BACKEND = """
import pathlib, zipfile

def build_wheel(folder, config_settings=None, metadata_directory=None):
    name, version, requires = {name!r}, {version!r}, {requires!r}
    info, wheel = f"{{name}}-{{version}}.dist-info", f"{{name}}-{{version}}-py3-none-any.whl"
    files = {{
        f"{{name}}/__init__.py": pathlib.Path("rib.py").read_text(),
        f"{{info}}/METADATA": f"Metadata-Version: 2.1\\nName: {{name}}\\nVersion: {{version}}\\n"
        + "".join(f"Requires-Dist: {{each}}\\n" for each in requires),
        f"{{info}}/WHEEL": "Wheel-Version: 1.0\\nRoot-Is-Purelib: true\\nTag: py3-none-any\\n",
        f"{{info}}/entry_points.txt": f"[keelson.ribs]\\nrib = {{name}}:rib\\n",
    }}
    with zipfile.ZipFile(f"{{folder}}/{{wheel}}", "w") as archive:
        for path, text in files.items():
            archive.writestr(path, text)
        archive.writestr(f"{{info}}/RECORD", "".join(f"{{path}},,\\n" for path in files))
    return wheel
"""
PREAMBLE = '''
import asyncio, ctypes, inspect, os, pathlib, sys, time
from keelson_mcp import Needs, ProposedCall, Refusal, Rib, RibContext, Verdict

rib = Rib({id!r}, sandbox=Needs({needs}))

async def evaluate(ctx, code):
    value = eval(code, globals() | {{"ctx": ctx}})
    return {{"value": await value if inspect.isawaitable(value) else value}}

@rib.tool()
async def run(ctx: RibContext, code: str) -> dict:
    """Evaluate an expression."""
    return await evaluate(ctx, code)
'''


def write_rib(parent, id, body="", *, needs="", version="1.0", requires=(), building=""):
    """A package whose rib has the tool `run`. `building` is code that its backend runs first."""
    folder = parent / f"keelson-rib-{id}"
    folder.mkdir(exist_ok=True)
    backend = BACKEND.format(name=folder.name.replace("-", "_"), version=version, requires=list(requires))
    (folder / "pyproject.toml").write_text(PYPROJECT)
    (folder / "backend.py").write_text(building + backend)
    (folder / "rib.py").write_text(PREAMBLE.format(id=id, needs=needs) + textwrap.dedent(body))
    return folder


def write_go_rib(parent, id, body):
    """Its wheel carries tree-sitter and Go's grammar, so that installing it needs no index."""
    import tree_sitter
    import tree_sitter_go

    folder = write_rib(parent, id, body)
    for package in (tree_sitter, tree_sitter_go):
        shutil.copytree(package.__path__[0], folder / package.__name__, dirs_exist_ok=True)
    packing = "        for path in pathlib.Path().glob('tree_sitter*/**/*.*'): archive.write(path)\n"
    backend = folder / "backend.py"
    backend.write_text(backend.read_text().replace("    return wheel", f"{packing}    return wheel"))
    return folder


def run(wire, id, code):
    return wire.data(f"mcp__{id}__run", code=code)["value"]


def refused(wire, id, code):
    return wire.refused(f"mcp__{id}__run", code=code)
