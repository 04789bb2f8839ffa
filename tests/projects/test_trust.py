"""A project's own config, and servers that belong to some projects only."""

import subprocess

import tomlkit

from tests.support.keelson import child, faulty


def write_project_config(folder, **tables):
    (folder / ".keelson").mkdir(exist_ok=True)
    (folder / ".keelson" / "config.toml").write_text(tomlkit.dumps(tables))


def git(folder, *args):
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.com"]
    subprocess.run(["git", *identity, *args], cwd=folder, check=True, capture_output=True)


def test_a_clone_runs_nothing_until_it_is_trusted_and_again_after_an_edit(keelson):
    mark = keelson.root / "ran"
    write_project_config(
        keelson.project, servers={"x": {"command": "touch", "args": [str(mark)], "sandbox": False}}
    )
    wire = keelson.connect()
    assert "Unknown tool" in wire.refused("mcp__x__anything")
    assert "keelson-mcp trust" in keelson.data("status")["project"]["error"]
    assert not mark.exists()

    write_project_config(keelson.project, servers={"a": faulty("a")}, policy={"deny": ["mcp__host__status"]})
    assert keelson.data("trust")["servers"] == ["a"]
    assert wire.call("mcp__a__echo", text="hi") == "hi"
    assert keelson.data("restart", "a")["tools"]

    write_project_config(keelson.project, servers={"a": faulty("edited")})
    assert "Unknown tool" in wire.refused("mcp__a__echo", text="hi")
    assert "denied" in wire.refused("mcp__host__status")
    assert "changed" in keelson.data("status")["project"]["error"]

    keelson.data("trust")
    keelson.stop()
    wire = keelson.connect()
    assert wire.find("[edited/echo]")
    keelson.data("trust", "--revoke")
    assert "Unknown tool" in wire.refused("mcp__a__echo", text="hi")


def test_two_projects_servers_of_one_id_have_homes_of_their_own(keelson):
    homes = set()
    for folder in (keelson.project, keelson.user_home / "other"):
        folder.mkdir(exist_ok=True)
        write_project_config(folder, servers={"db": child("fault_server.py", "${home}")})
        keelson.data("trust", folder)
        homes |= {
            tool["description"]
            for tool in keelson.connect(cwd=folder).tools()
            if tool["name"] == "mcp__db__echo"
        }
    assert len(homes) == 2


def test_a_project_cannot_set_the_machine_s_keys_or_take_the_user_s_ids(keelson):
    keelson.configure({"a": faulty("a")})
    write_project_config(keelson.project, unconfined=True)
    assert "unconfined is not a known key" in keelson.cli("trust").stdout
    write_project_config(keelson.project, servers={"a": faulty("other")})
    assert "duplicate_id" in keelson.cli("trust").stdout


def test_a_server_stays_with_its_project_and_that_project_s_worktrees(keelson):
    git(keelson.project, "init")
    git(keelson.project, "commit", "--allow-empty", "-m", "Start")
    git(keelson.project, "worktree", "add", "../linked")
    keelson.configure({"a": faulty("a", projects=[str(keelson.project)])})
    assert keelson.connect(cwd=keelson.root / "linked").call("mcp__a__echo", text="hi") == "hi"
    elsewhere = keelson.connect(cwd=keelson.user_home)
    assert "Unknown tool" in elsewhere.refused("mcp__a__echo", text="hi")
    assert elsewhere.data("mcp__host__status")["servers"] == []


def test_a_filter_decides_which_tools_there_are(keelson):
    wire = keelson.configure({"a": faulty("a", tools=["echo", "w*"], disabled_tools=["whoami"])}).connect()
    assert "mcp__a__echo" in wire.names()
    for name in ("whoami", "crash"):
        assert "Unknown tool" in wire.refused(f"mcp__a__{name}")


def test_a_server_is_in_every_project_but_those_excepted(keelson):
    keelson.configure({"a": faulty("a", except_projects=[str(keelson.project)])})
    assert "Unknown tool" in keelson.connect().refused("mcp__a__echo", text="hi")
    assert keelson.connect(cwd=keelson.user_home).call("mcp__a__echo", text="hi") == "hi"
