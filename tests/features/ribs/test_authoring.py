"""What a rib's author meets: the scaffold, the guide, the test helper and the examples."""

import importlib
import json
import re
import shlex
import socket
import subprocess

import pytest

from keelson_mcp import Refusal, Rib, RibContext
from keelson_mcp.testing import trial
from tests.support import ROOT


def test_the_guide_leads_from_nothing_to_a_called_tool(keelson):
    keelson.with_registries()
    printed, files = "", ["keelson_rib_tides/__init__.py", "tests/test_rib.py"]
    package = keelson.project / "keelson-rib-tides"

    def run_its_tests():
        done = keelson.run("rib", "test", cwd=package)
        assert done.returncode == 0 and "1 passed" in done.stdout, done.stdout + done.stderr

    for language, code in re.findall(r"```(sh|python)\n(.*?)```", (ROOT / "docs/ribs.md").read_text(), re.S):
        if language == "python":
            (package / files.pop(0)).write_text(code)
        for line in code.splitlines() if language == "sh" else ():
            done = keelson.run(*shlex.split(line)[1:])
            assert done.returncode == 0, done.stderr
            printed += done.stdout
    assert "06:42" in printed and "Left Dover" in printed
    run_its_tests()


@pytest.mark.slow
def test_rib_test_has_the_dependencies_that_the_rib_declares_and_no_others(keelson):
    keelson.with_registries()
    assert "keelson-mcp rib test\n" in keelson.run("rib", "new", "tides", "my rib").stdout
    package = keelson.project / "my rib"
    code, project = package / "keelson_rib_tides/__init__.py", package / "pyproject.toml"
    plain = code.read_text()
    code.write_text(f"import yaml\n{plain}")  # The host has it, but does not share it with an installed rib.
    reply = json.loads(keelson.cli("rib", "test", package).stdout)
    assert reply["code"] == "bad_rib" and "No module named 'yaml'" in reply["error"]

    code.write_text(f"import cowsay\n{plain}")
    declared = project.read_text().replace("dependencies = []", 'dependencies = ["cowsay"]')
    project.write_text(f'{declared}\n[dependency-groups]\ndev = ["toml"]\n')
    (package / "tests/test_more.py").write_text("import toml\ndef test_fails(): assert toml.loads('')\n")
    done = keelson.run("rib", "test", package, "-q")
    assert done.returncode == 1 and "1 failed, 1 passed" in done.stdout, done.stdout + done.stderr


@pytest.mark.parametrize("id", ["host", "a_b", "../x"])
def test_a_bad_id_scaffolds_nothing(keelson, id):
    assert keelson.cli("rib", "new", id).returncode == 2
    assert list(keelson.project.iterdir()) == []


async def test_a_trial_gives_a_rib_its_secrets_and_runs_its_hooks():
    rib, events = Rib("vault"), []

    @rib.on_start
    async def started(ctx: RibContext) -> None:
        events.append("start")

    @rib.on_stop
    async def stopped(ctx: RibContext) -> None:
        events.append("stop")

    @rib.tool()
    async def length(ctx: RibContext, name: str) -> int:
        return len(await ctx.secret(name))

    async with trial(rib, secrets={"token": "dummy"}) as host:
        assert await host.call("length", name="token") == 5
        with pytest.raises(Refusal, match="secret set rib_vault_other"):
            await host.call("length", name="other")
    assert events == ["start", "stop"]


def example(monkeypatch, id):
    monkeypatch.syspath_prepend(ROOT / "examples" / f"keelson-rib-{id}")
    return importlib.import_module(f"keelson_rib_{id}").rib


async def test_the_todos_example(monkeypatch, tmp_path):
    (tmp_path / "a.py").write_text("x = 1\ny = 2  # FIXME: name these\n")
    async with trial(example(monkeypatch, "todos"), project=tmp_path) as host:
        assert (await host.call("list"))["rows"] == [["a.py:2", "FIXME", "name these"]]
        with pytest.raises(Refusal, match="minimum"):
            await host.call("list", limit=-1)


async def test_the_todos_example_skips_ignored_files_and_says_what_it_leaves_out(monkeypatch, tmp_path):
    subprocess.run(["git", "init", "-q", tmp_path], check=True)
    (tmp_path / ".gitignore").write_text("build/\n*.gen.py\n")
    (tmp_path / "build").mkdir()
    for name in ("a.gen.py", "build/b.py", "z.py"):
        (tmp_path / name).write_text("# TODO: this\n" * 201)
    async with trial(example(monkeypatch, "todos"), project=tmp_path) as host:
        first = await host.call("list")
        assert (len(first["rows"]), first["paging"]["total"]) == (200, 201)
        assert (await host.call("list", **first["paging"]["next"]))["rows"] == [["z.py:201", "TODO", "this"]]


async def test_the_todos_example_goes_on_past_a_folder_that_it_cannot_read(monkeypatch, tmp_path):
    # No mode stops root, but a path that is too long stops everyone.
    subprocess.run(["mkdir", "-p", "/".join(["d" * 250] * 17)], cwd=tmp_path, check=True)
    (tmp_path / "z.py").write_text("# HACK: this\n")
    async with trial(example(monkeypatch, "todos"), project=tmp_path) as host:
        found = await host.call("list")
    assert found["rows"] == [["z.py:1", "HACK", "this"]] and "could not be read: 1" in found["title"]


async def test_the_watch_example(monkeypatch):
    async with trial(example(monkeypatch, "watch")) as host:
        with pytest.raises(Refusal, match="at least 1 character"):
            await host.call("services_add", name="  ", port=80)
        with socket.create_server(("127.0.0.1", 0)) as service:
            await host.call("services_add", name="db", port=service.getsockname()[1])
            assert await host.call("services") == {"db": True}
        (card,) = (await host.snapshot("rib:watch:board"))["sections"][1]["items"]
        assert card["badge"]["text"] == "down"
