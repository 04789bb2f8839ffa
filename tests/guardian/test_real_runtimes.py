"""Real runtimes, in the user's home and in a folder that they cannot read, cause no denial worth telling."""

import shutil
from pathlib import Path

import pytest

from tests.support.programs import npm_program, program

pytestmark = pytest.mark.slow
JAVASCRIPT = {"main.ts": "import n from './part.ts'; console.log(n)", "part.ts": "export default 42"}
JAVA = {"Main.java": "class Main { public static void main(String[] a) { System.out.println(42); } }"}
GO = {"go.mod": "module a\ngo 1.19", "main.go": 'package main\nimport "fmt"\nfunc main() { fmt.Println(42) }'}


async def run(world, *argv):
    launch = world.launch(*argv, cwd=world.project, real_home=True)
    process = await world.guardian.spawn(launch)
    outcome = await world.finish(process)
    denied = {denial.subject for denial in process.denials.unclaimed.all(probes=False)}
    assert denied <= {str(world.project)}  # A look at the working folder, which a server's start excuses.
    assert outcome.code == 0, outcome.err
    return outcome.out


@pytest.mark.parametrize(
    ("find", "command", "files"),
    [
        (npm_program, "bun main.ts", JAVASCRIPT),
        (npm_program, "deno run main.ts", JAVASCRIPT),
        (program, "java Main.java", JAVA),
        (program, "go run .", GO),
    ],
    ids=["bun", "deno", "java", "go"],
)
async def test_a_program_behind_a_wrapper(world, find, command, files):
    if find is program and not shutil.which(command.split()[0]):
        pytest.skip(f"{command.split()[0]} is not installed")
    world.env["PATH"] = f"{Path(find(command.split()[0])).parent}:{Path(program('node')).parent}:/usr/bin"
    for name, text in files.items():
        world.file(f"code/tool/{name}", text)
    assert await run(world, "sh", "-c", f"cd ~/code/tool && exec {command}") == "42"
