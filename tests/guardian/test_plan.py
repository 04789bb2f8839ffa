from pathlib import Path

import pytest

from keelson_mcp import Refusal
from keelson_mcp.guardian import Sandbox


async def refusal(world, *argv, **more):
    with pytest.raises(Refusal) as caught:
        await world.run(*argv or ["true"], **more)
    assert caught.value.remedy
    return caught.value.code


async def environment(world, **more):
    return dict(line.split("=", 1) for line in (await world.run("env", **more)).out.splitlines())


@pytest.mark.parametrize(
    "name",
    [".", "..", ".keelson", ".keelson/servers/b", ".ssh", ".ssh/keys", ".aws", ".config", ".claude"],
)
async def test_a_grant_that_exposes_secrets_is_refused_under_any_name(world, name, tmp_path):
    (world.user / name).mkdir(parents=True, exist_ok=True)
    (alias := tmp_path / "alias").symlink_to(world.user / name)
    for path in (world.user / name, alias):
        assert await refusal(world, sandbox=Sandbox(read=(path,))) == "dangerous_grant"
        assert await refusal(world, sandbox=Sandbox(write=(path,))) == "dangerous_grant"


async def test_credentials_that_are_kept_in_a_project_are_protected_there(world):
    (world.user / ".ssh").symlink_to(world.file("project/ssh/key").parent)
    assert await refusal(world, sandbox=Sandbox(read=(world.project,))) == "dangerous_grant"


async def test_agents_checkouts_are_ordinary_and_their_plugins_only_readable(world):
    checkout, plugin = world.file(".codex/worktrees/1/x").parent, world.file(".claude/plugins/p/x").parent
    assert (await world.run("true", sandbox=Sandbox((plugin,), (checkout,)))).code == 0
    assert await refusal(world, sandbox=Sandbox(write=(plugin,))) == "dangerous_grant"
    assert await refusal(world, sandbox=Sandbox(write=(world.file(".bashrc"),))) == "dangerous_grant"


async def test_only_the_host_grants_parts_of_its_home(world):
    code = world.file(".keelson/ribs/tides/code", "tides")
    assert (await world.run("cat", code, own_read=(code.parent,))).out == "tides"
    assert await refusal(world, own_read=(world.home.root,)) == "dangerous_grant"
    assert await refusal(world, world.file(".keelson/tool", "#!/bin/sh", 0o755)) == "dangerous_grant"


async def test_a_link_out_of_a_granted_folder_is_not_granted(world):
    (link := world.project / "out").symlink_to(world.file("papers/taxes").parent)
    assert await refusal(world, sandbox=Sandbox((link,), (world.project,))) == "dangerous_grant"
    assert await refusal(world, sandbox=Sandbox((world.project,), (link,))) == "dangerous_grant"


async def test_a_kept_plan_does_not_follow_a_link_put_in_a_grants_place(world):
    plan = await world.guardian.plan(world.launch("true", sandbox=Sandbox((world.project,))))
    world.project.rmdir()
    world.project.symlink_to(world.user)
    with pytest.raises(Refusal, match="moved or replaced"):
        await world.guardian.spawn(plan)


async def test_what_cannot_start_is_named(world):
    gone = world.user / "gone"
    assert await refusal(world, "no-such-command") == "command_not_found"
    assert await refusal(world, gone) == "command_not_found"
    assert await refusal(world, world.file("plain")) == "command_not_executable"
    assert await refusal(world, world.file("crlf", "#!/bin/sh\r\n", 0o755)) == "spawn_failed"
    assert await refusal(world, cwd=gone) == "bad_cwd"
    assert await refusal(world, sandbox=Sandbox((gone,))) == "missing_grant"
    assert await refusal(world, sandbox=Sandbox((Path("relative"),))) == "bad_grant"


async def test_a_relative_command_is_found_in_cwd(world):
    world.file("project/run", "#!/bin/sh\npwd", 0o755)
    outcome = await world.run("./run", cwd=world.project, sandbox=Sandbox((world.project,)))
    assert outcome.out == str(world.project)


async def test_the_environment_is_scrubbed(world, monkeypatch):
    monkeypatch.setenv("TZ", "decoy")
    world.env |= {"API_KEY": "decoy", "DISPLAY": ":7", "LANG": "de_DE.UTF-8"}
    for sandbox, home in ((Sandbox(), world.private), (None, world.user)):
        env = await environment(world, sandbox=sandbox, env={"PASSED": "1"})
        assert "decoy" not in env.values()
        assert ("DISPLAY" in env) == (sandbox is None)
        assert (env["HOME"], env["LANG"], env["PASSED"]) == (str(home), "de_DE.UTF-8", "1")


async def test_an_empty_caller_environment_is_enough(world):
    world.env = {}
    assert (await world.run("mktemp")).code == 0


async def test_registry_proxy_and_certificates_arrive_without_logins(world):
    ca = world.file("certs/corp.pem", "corp")
    world.file(
        ".npmrc",
        '\ufeffregistry = "https://npm.example/" ; ours\r\n@corp:registry=https://me:decoy@corp.example/\r\n'
        "//npm.example/:_authToken=decoy\r\ncafile=~/certs/corp.pem\r\n",
    )
    world.file(".config/uv/uv.toml", '[[index]]\nurl = "https://decoy@py.example/simple"\ndefault = true')
    world.env |= {"HTTPS_PROXY": "me:de@coy@proxy.example:3128", "npm_config__authToken": "decoy"}
    env = await environment(world)
    assert "decoy" not in str(env)
    assert env["npm_config_registry"] == "https://npm.example/"
    assert env["npm_config_@corp:registry"] == "https://corp.example/"
    assert env["UV_DEFAULT_INDEX"] == "https://py.example/simple"
    assert env["HTTPS_PROXY"] == "proxy.example:3128"
    assert (await world.run("cat", ca, world.user / ".npmrc")).out == "corp"
