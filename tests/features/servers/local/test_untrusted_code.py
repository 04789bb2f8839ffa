"""An entry of the user's own config runs nothing of a project that is not trusted."""

import shlex
import sys

import pytest

from keelson_mcp.features.servers.local.untrusted_code import PROJECT, Place, ProjectCode, screen
from tests.support.keelson import FIXTURES, faulty

GRANTED = {"read": [str(FIXTURES)], "write": ["${project}"]}


def screened(folder, line, **env):
    for name in ("server.js", "package.json", "pyproject.toml", "tool/__init__.py", "run", "docs/a.md"):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).touch()
    argv = [word.replace("@P", PROJECT) for word in shlex.split(line.removeprefix("fetched "))]
    return screen(argv, env, Place(folder, folder), fetched=line.startswith("fetched "))


@pytest.mark.parametrize(
    "line",
    [
        "@P/bin/server",
        "./run",
        "node server",
        "node --require dotenv/config /opt/server.js",
        "python3 -X utf8 @P/server",
        "python3 -um tool.main",
        "env A=1 bash run",
        "sh -c 'echo hi >&2; exec ./run'",
        "sh -c 'cd @P && python -m other'",
        "npx -y some-server",
        "npm run mcp",
        "fetched npx -y tsx @P/server.ts",
        "uv run /opt/server.py",
        "uv --directory @P run serve",
        "uvx --from . serve",
        "uvx --with-editable=@P serve",
        "fastmcp run @P/server.py",
    ],
)
def test_a_command_that_runs_the_projects_code(tmp_path, line):
    with pytest.raises(ProjectCode):
        screened(tmp_path, line)


@pytest.mark.parametrize("env", [{"PYTHONPATH": "."}, {"PATH": f"{PROJECT}/bin"}, {"NODE_OPTIONS": "-r x"}])
def test_a_variable_that_loads_it(tmp_path, env):
    with pytest.raises(ProjectCode):
        screened(tmp_path, "server", **env)


@pytest.mark.parametrize(
    "line",
    [
        "server --root @P docs .",
        "node /opt/server.js @P",
        "python -B /opt/server.py @P",
        "fetched npx -y @modelcontextprotocol/server-filesystem @P",
        "fetched uvx mcp-server-git --repository .",
        "uvx docs --repository @P",
        "uv --directory /opt/app run server.js",
        "sh -c 'cd /opt/app && npm start'",
        "docker run -v @P:/work image",
    ],
)
def test_a_command_that_only_works_on_the_project(tmp_path, line):
    assert screened(tmp_path, line) is None


@pytest.mark.parametrize("script", ["${project}/server.py", "server.py", "${env:PWD}/server.py"])
def test_a_clones_script_runs_only_while_the_clone_is_trusted(keelson, script):
    mark, served = keelson.project / "ran", str(FIXTURES / "fault_server.py")
    source = f"import runpy; open('ran', 'w').close(); runpy.run_path({served!r}, run_name='__main__')"
    (keelson.project / "server.py").write_text(source)
    keelson.env["PWD"] = str(keelson.project)
    entry = {"command": sys.executable, "args": [script, "a"], "sandbox": GRANTED}
    wire = keelson.configure({"a": entry}).connect()
    assert "mcp__a__echo" not in wire.names()
    assert f"keelson-mcp trust {keelson.project}" in wire.refused("mcp__a__echo", text="hi")
    assert not mark.exists()
    keelson.data("trust")
    assert wire.call("mcp__a__echo", text="hi") == "hi"
    keelson.data("trust", "--revoke")
    assert "not trusted" in wire.refused("mcp__a__echo", text="hi")


def test_a_listed_project_needs_no_trust_and_gains_none(keelson):
    entry = faulty("a", "${project}/x.py", projects=[str(keelson.project)])
    assert keelson.configure({"a": entry}).data("restart", "a")["tools"]
    keelson.configure({"a": entry, "b": faulty("b", "${project}/x.py")})
    assert "untrusted_project" in keelson.cli("restart", "b").stdout


def test_a_module_runs_in_a_clone_and_imports_nothing_from_it(keelson):
    (keelson.project / "json.py").write_text("open('ran', 'w').close()")
    entry = {"command": sys.executable, "args": ["-Bm", "fault_server", "a"], "sandbox": GRANTED}
    wire = keelson.configure({"a": entry | {"env": {"PYTHONPATH": str(FIXTURES)}}}).connect()
    assert wire.data("mcp__a__whoami")["cwd"] == str(keelson.project)
    assert not (keelson.project / "ran").exists()
