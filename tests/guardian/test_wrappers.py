from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from keelson_mcp.guardian import Sandbox
from keelson_mcp.guardian.runtimes.wrappers import Command, commands_in

SHELL = Command(("/srv/tool/run.sh", "one"), Path("/cwd"), {"HOME": "/home/me", "PATH": "/usr/bin"})
PNPM_SHIM = r"""#!/bin/sh
basedir=$(dirname "$(echo "$0" | sed -e 's,\\,/,g')")
case `uname` in
    *CYGWIN*|*MINGW*) basedir=`cygpath -w "$basedir"`;;
esac
if [ -x "$basedir/node" ]; then
  exec "$basedir/node"  "$basedir/../.pnpm/tool@1/node_modules/tool/cli.js" "$@"
else
  exec node  "$basedir/../.pnpm/tool@1/node_modules/tool/cli.js" "$@"
fi
"""


@pytest.fixture
def nvm(world):
    """A Node that prints its script."""
    world.file(".nvm/versions/node/v24/lib/node_modules/npm/package.json")
    world.file("tool/server.js", "served")
    return world.file(".nvm/versions/node/v24/bin/node", '#!/bin/sh\nprintf "24 "; cat "$1"', 0o755).parent


@pytest.mark.parametrize(
    ("text", "cwd", "argv"),
    [
        ("cd ~/a && A=1 node 'b c.js' 2>/dev/null", "/home/me/a", ("node", "b c.js")),
        (
            'D="$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)"\nnode "$D/x"',
            "/cwd",
            ("node", "/srv/tool/../x"),
        ),
        ('cd "${0%/*}" # it\'s here\nnode \\\n x "$@"', "/srv/tool", ("node", "x", "one")),
        ('if true; then ${NODE:-node} "$UNSET/x" $(date) $1; fi', "/cwd", ("node", "one")),
    ],
)
def test_the_commands_in_a_shells_text(text, cwd, argv):
    assert (Path(cwd), argv) in [(found.cwd, found.argv) for found in commands_in(text, SHELL)]


@given(st.text("ab0 \n\r\t\x0b'\"\\$(){}`;&|<>#=~:-/@"))
def test_any_text_can_be_read(text):
    assert all(found.argv for found in commands_in(text, SHELL))


@pytest.mark.parametrize(
    "argv",
    [
        ["env", "-u", "B", "A=1", "node", "{}/tool/server.js"],
        ["env", "-C", "{}/tool", "timeout", "60", "node", "server.js"],
        ["bash", "-ec", "cd {}/tool && exec node server.js"],
        ["sh", "-c", 'exec "$@"', "sh", "node", "{}/tool/server.js"],
    ],
)
async def test_a_wrapper_gets_the_callers_node_and_its_script(world, nvm, argv):
    world.env["PATH"] = f"{nvm}:/usr/bin"
    outcome = await world.run(*(word.format(world.user) for word in argv))
    assert outcome.out == "24 served", outcome.err


@pytest.mark.parametrize("shell", [[], ["bash", "-e"]])
@pytest.mark.parametrize("choice", ['export PATH="{nvm}:$PATH"', ". {user}/.nvm/nvm.sh"])
async def test_a_wrapper_script_that_chooses_its_own_node(world, nvm, shell, choice):
    world.file(".nvm/nvm.sh", f"PATH={nvm}:$PATH")
    world.file("bin/node", "#!/bin/sh\necho another", 0o755)
    world.env["PATH"] = f"{world.user}/bin:/usr/bin"
    text = (
        f'#!/bin/sh\n{choice.format(nvm=nvm, user=world.user)}\nexec node "$(dirname "$0")/../tool/server.js"'
    )
    outcome = await world.run(*shell, world.file("scripts/run", text, 0o755))
    assert outcome.out == "24 served", outcome.err


async def test_a_shim_of_pnpms(world, nvm):
    world.env["PATH"] = f"{nvm}:/usr/bin"
    world.file("app/node_modules/.pnpm/tool@1/node_modules/tool/cli.js", "served")
    outcome = await world.run(world.file("app/node_modules/.bin/tool", PNPM_SHIM, 0o755))
    assert outcome.out == "24 served", outcome.err


async def test_only_the_users_own_words_bring_code(world, nvm):
    world.env["PATH"] = f"{nvm}:/usr/bin"
    text = f"#!/bin/sh\nnode {world.user}/tool/server.js"
    planted, packaged = (world.file(name, text, 0o755) for name in ("project/run", "node_modules/a/run"))
    for argv in ([planted], ["sh", planted], ["env", planted], [packaged]):
        assert (await world.run(*argv, sandbox=Sandbox(write=(world.project,)))).out == "24"
    assert (await world.run("sh", "-c", text, toolchains=True)).out == "24"


async def test_a_wrapper_brings_no_file_that_it_only_reads(world):
    secret = world.file("tool/secrets.sh", "echo decoy")
    assert (await world.run("bash", "-c", f"cat {secret}; source {secret}")).out == ""


async def test_a_wrapper_that_starts_itself_is_planned(world):
    script = world.file(
        "tool/run", '#!/bin/sh\n[ "$1" ] && echo ran && exit\n' + '"$0" again || ' * 9 + ":", 0o755
    )
    assert (await world.run(script)).out == "ran"
