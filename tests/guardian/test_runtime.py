import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from keelson_mcp import Refusal
from keelson_mcp.guardian import Sandbox

NODE = shutil.which("node")
needs_node = pytest.mark.skipif(not NODE, reason="node is not installed")


def make_venv(path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", path], check=True)
    return path / "bin/python", Path(sysconfig.get_path("purelib", "venv", {"base": path}))


def peek(path):
    return f"\ntry: print(open('{path}').read())\nexcept PermissionError: print('denied')"


async def test_a_script_in_the_home_brings_nothing_else(world):
    script = world.file("server.py", peek(world.file("private.py", "decoy")))
    assert (await world.run(sys.executable, "-B", script)).out == "denied"
    assert (await world.run(sys.executable, "-B", script, sandbox=None)).out == "decoy"


async def test_a_script_brings_its_modules_but_not_the_data_beside_them(world):
    world.file("tool/sibling.py")
    world.file("tool/package/__init__.py")
    script = world.file("tool/server.py", "import sibling, package" + peek(world.file("tool/.env", "decoy")))
    assert (await world.run(sys.executable, script)).out == "denied"


async def test_a_linked_entry_point_of_a_venv_with_an_editable_install(world):
    python, packages = make_venv(world.user / ".local/share/my tools/tides")
    (packages / "tides.pth").write_text(str(world.file("code/tides/__init__.py").parents[1]))
    body = "import ssl, tides" + peek(world.file(".local/share/other/data"))
    wrapper = f"#!/bin/sh\n'''exec' \"{python}\" \"$0\" \"$@\"\n' '''\n{body}"
    entry = world.file(python.with_name("tides"), wrapper, 0o755)
    (world.user / ".local/bin").mkdir()
    (world.user / ".local/bin/tides").symlink_to(entry)
    world.env["PATH"] += f":{world.user}/.local/bin"
    outcome = await world.run("tides")
    assert outcome.out == "denied", outcome.err


async def test_a_venv_in_a_writable_project_runs_but_cannot_widen_the_sandbox(world):
    python, packages = make_venv(world.project / ".venv")
    secret = world.file("papers/taxes.py", "decoy", 0o755)
    (packages / "x.pth").write_text(str(secret.parent))
    (world.project / ".venv/share").symlink_to(secret.parent)
    sandbox = Sandbox(write=(world.project,))
    assert (await world.run(python, "-c", peek(secret), sandbox=sandbox)).out == "denied"

    (link := world.project / "server.py").symlink_to(secret)
    shebang = world.file("project/run", f"#!{secret}", 0o755)
    for argv in ([python, link], [link], [shebang]):
        plan = await world.guardian.plan(world.launch(*argv, sandbox=sandbox))
        assert not plan.profile.can_read(str(secret))


@needs_node
async def test_a_bin_link_under_nvm(world):
    prefix = world.user / ".nvm/versions/node/v20"
    world.file(prefix / "lib/node_modules/dep/index.js", "module.exports = 'dep'")
    code = "#!/usr/bin/env node\nconsole.log(require('dep'), process.execPath)"
    script = world.file(prefix / "lib/node_modules/tool/cli.js", code, 0o755)
    npmrc = world.file(prefix / "etc/npmrc")
    (prefix / "bin").mkdir()
    (prefix / "bin/tool").symlink_to(os.path.relpath(script, prefix / "bin"))
    shutil.copy(NODE, prefix / "bin/node")
    world.env["PATH"] = f"{prefix}/bin:/usr/bin"
    assert (await world.run("tool")).out == f"dep {prefix}/bin/node"
    assert not (await world.guardian.plan(world.launch("tool"))).profile.can_read(str(npmrc))
    (prefix / "bin/node").unlink()


@needs_node
async def test_a_built_node_checkout(world):
    world.env["PATH"] = os.path.dirname(NODE)
    world.file("tool/package.json", '{"type": "module"}')
    world.file("tool/node_modules/dep/index.js", "module.exports = 'dep'")
    world.file("tool/dist/part.js", "export default 'part'")
    secret = world.file("tool/.env", "decoy")
    (world.user / "node_modules").symlink_to(secret.parent)
    code = f"""import dep from 'dep'; import part from './part.js'; import fs from 'fs'
        fs.readFile('{secret}', error => console.log(dep, part, error.code))"""
    assert (await world.run("node", world.file("tool/dist/index.js", code))).out == "dep part EACCES"


@pytest.mark.parametrize("manager", ["pyenv", "mise"])
async def test_a_shim_is_resolved_on_the_host_for_commands_and_shebangs(world, manager):
    answer = world.file("choice", sys.executable)
    program = world.file(f".{manager}/bin/{manager}", f'#!/bin/sh\n[ "$1" = which ] && cat {answer}', 0o755)
    (shims := world.user / f".{manager}/shims").mkdir()
    (shims / "python").symlink_to(program)
    world.env["PATH"] = f"{shims}:/usr/bin"
    code = "import sys; print(sys.executable)"
    assert (await world.run("python", "-c", code)).out == sys.executable
    script = world.file("project/run", f"#!/usr/bin/env python\n{code}", 0o755)
    assert (await world.run(script, sandbox=Sandbox(write=(world.project,)))).out == sys.executable
    answer.unlink()
    with pytest.raises(Refusal, match=f"{manager} which python"):
        await world.run("python")


async def test_bunx_lists_its_working_folder_and_nothing_in_it(world):
    bunx = world.file("bin/bunx", "#!/bin/sh", 0o755)
    world.file("project/private/notes")
    world.env["PATH"] = f"{bunx.parent}:/usr/bin"
    outcome = await world.run("sh", "-c", "ls; ls private; exit; bunx a", cwd=world.project)
    assert outcome.out == "private"
    assert (await world.run("ls", cwd=world.project)).out == ""
