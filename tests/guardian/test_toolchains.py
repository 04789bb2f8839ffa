import shutil

import pytest


def starts(name):
    """A server that starts a program by name. `execvp` goes on to the next folder when one is denied."""
    return f"import os; os.execvp('{name}', ['{name}', 'own'])"


async def test_the_path_is_the_callers_without_its_relative_folders(world):
    world.env["PATH"] = f"{world.user}/missing:.:{world.user}/.docker/bin:/usr/bin"
    program = world.file(".docker/bin/tool", "#!/bin/sh", 0o755)
    plan = await world.guardian.plan(world.launch("true"))
    assert plan.env["PATH"] == world.env["PATH"].replace(":.:", ":")
    assert not plan.profile.can_read(str(program))


@pytest.mark.parametrize("folder", ["bin", ".local/bin", "tools/kubectl-1.33", "."])
async def test_a_program_on_the_path_answers_before_the_systems(world, folder):
    data = world.file(f"{folder}/notes.txt")
    shutil.copy("/bin/echo", data.with_name("cat"))
    world.file(f"{folder}/ls", "#!/bin/sh\necho script", 0o755)
    world.env["PATH"] = f"{data.parent}:/usr/bin"
    assert (await world.python(starts("cat"))).out == "own"
    assert (await world.python(starts("ls"))).out == "script"
    assert not (await world.guardian.plan(world.launch("true"))).profile.can_read(str(data))


@pytest.mark.parametrize(
    "line",
    ["export GITHUB_TOKEN=x", "psql postgres://me:x@db/", "run --auth 0123456789abcdef0123456789abcdef"],
)
async def test_a_script_that_may_hold_a_credential_is_only_for_its_own_server(world, line):
    script = world.file("bin/other-server", "#!/bin/sh\n", 0o755)
    world.env["PATH"] = f"{script.parent}:/usr/bin"
    assert (await world.run("cat", script)).code == 0
    script.write_text(f"#!/bin/sh\necho ran; exit\n{line}")
    assert (await world.run("cat", script)).out == ""
    assert (await world.run("other-server")).out == "ran"


async def test_a_projects_bin_folder_brings_nothing_beside_it(world):
    world.env["PATH"] = f"{world.file('shop/bin/rails', '#!/bin/sh', 0o755).parent}:/usr/bin"
    assert (await world.run("cat", world.file("shop/lib/prices.rb", "decoy"))).out == ""


async def test_a_shim_that_a_server_starts_chooses_its_version_in_the_sandbox(world):
    text = '#!/bin/sh\nexec "$NODENV_ROOT/versions/$(cat "$NODENV_ROOT/version")/bin/node"'
    world.env["PATH"] = f"{world.file('.nodenv/shims/node', text, 0o755).parent}:/usr/bin"
    world.file(".nodenv/version", "24")
    world.file(".nodenv/versions/24/lib/node_modules/npm/package.json")
    npmrc = world.file(".nodenv/versions/24/etc/npmrc", "decoy")
    world.file(".nodenv/versions/24/bin/node", f"#!/bin/sh\necho 24; cat {npmrc}", 0o755)
    assert (await world.python(starts("node"))).out == "24"


async def test_an_entrys_own_path_chooses_the_command(world):
    own = world.file("own/cat", "#!/bin/sh\necho own", 0o755)
    assert (await world.run("cat", env={"PATH": f"{own.parent}:/usr/bin"})).out == "own"
