"""A language server's life: confined, in step with the disk, and replaced by names when it fails."""

import asyncio
import os
import signal
from pathlib import Path

import pytest
import tomlkit

from keelson_mcp.features.code.language_servers import pool
from keelson_mcp.features.code.language_servers.session import Session
from tests.support.waiting import is_running
from tests.support.workflow_runs import until

FILES = {"src/lib.py": "def total(): ...\n", "tests/user.py": "from lib import total\ntotal()\n"}
SCRIPTS = {
    "a.ts": "export const limit = 1\n",
    "b.ts": "import {limit} from './a'\n[limit].map(x => x.limit)\n",
}
EMPTY_REPLY = r"""id=$(head -c 70 | grep -o '[0-9]*,' | tr -d ',\n')
printf 'Content-Length: 29\r\n\r\n{"id":%10s,"result":{}}' $id;"""


def servers(project):
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        try:
            if (process / "cwd").resolve() == project.root and is_running(int(process.name)):
                found.append(int(process.name))
        except OSError:
            continue
    return found


def fake_tsc(project, script):
    project.write({"node_modules/.bin/tsc": f"#!/bin/sh\n{script}\n", **SCRIPTS})
    (project.root / "node_modules/.bin/tsc").chmod(0o755)


async def test_one_server_follows_edits_and_is_replaced_when_it_dies_or_files_come(project):
    project.write(FILES)
    assert not servers(project)
    assert await project.uses("total") == {"callers": "tests/user.py:1 tests/user.py:2"}
    [first] = servers(project)
    project.write({"tests/user.py": "\nimport lib\nlib.total()\n"})
    assert await project.uses("total") == {"callers": "tests/user.py:3"}
    project.write({"tests/user.py": "import lib\n"})
    assert await project.uses("total") == {}
    assert servers(project) == [first]
    project.write({"new.py": "import lib\nlib.total()\n"})
    assert await project.uses("total") == {"callers": "new.py:2"}
    [second] = servers(project)
    os.kill(second, signal.SIGKILL)
    await until(lambda: not servers(project))
    await project.symbol("total")  # This one may learn of the death only by asking.
    found = await asyncio.gather(*(project.uses("total") for _ in range(5)))
    assert found == [{"callers": "new.py:2"}] * 5 and len(servers(project)) == 1


async def test_a_change_to_an_ignored_file_is_followed(project):
    project.write({".gitignore": "made\n", "user.py": "from made.api import X\nX().go()\n"})
    project.write({"lib.py": "class A:\n    def go(self): ...\nclass B:\n    def go(self): ...\n"})
    for name in "AB":
        project.write({"made/api.py": f"from lib import {name} as X\n"})
        assert await project.uses(f"{name}.go") == {"callers": "user.py:2"}


async def test_a_cancelled_rename_leaves_no_trace_in_the_server(project, monkeypatch):
    project.write(FILES)
    propose = Session.propose

    def cancel(self, path, text):
        propose(self, path, text)
        renaming.cancel()

    monkeypatch.setattr(Session, "propose", cancel)
    renaming = asyncio.create_task(project.rename("total", "sum_of"))
    await asyncio.wait([renaming])
    assert renaming.cancelled() and project.read(*FILES) == FILES
    assert await project.uses("total") == {"callers": "tests/user.py:1 tests/user.py:2"}
    assert len(servers(project)) == 1


async def test_an_idle_server_is_stopped(project, monkeypatch):
    monkeypatch.setattr(pool, "IDLE_SECONDS", 0)
    project.write(FILES)
    assert await project.uses("total")
    await until(lambda: not servers(project))


async def test_without_a_server_uses_are_listed_by_name_and_rename_is_refused(project, tmp_path):
    project.write(SCRIPTS)
    project.write({"App.vue": "<p>{{ limit }}</p>\n"})
    project.env["PATH"] = str(tmp_path)
    found = await project.symbol("limit")
    assert [use["path"] for use in found["unresolved"]] == ["App.vue"]
    assert [use["line"] for use in found["callers"]] == [1, 2]
    assert "by name" in found["basis"] and "npm install --save-dev typescript" in found["basis"]
    assert (await project.refusal("limit", "most")).code == "no_language_server"


async def test_a_projects_own_server_is_confined_and_its_failure_is_told(project, tmp_path):
    (tmp_path / "private").write_text("decoy")
    project.write({".env": "decoy"})
    fake_tsc(project, f"cat .env {tmp_path}/private >&2; echo x > written; echo out of luck >&2; exit 3")
    found = await project.symbol("limit")
    assert len(found["callers"]) == 2 and not (project.root / "written").exists()
    assert all(said in found["basis"] for said in ("by name", "exited with 3", "out of luck"))
    assert "decoy" not in found["basis"]
    assert (await project.refusal("limit", "most")).code == "language_server_failed"


@pytest.mark.parametrize(
    ("script", "said"),
    [
        ("", "gave no answer"),
        (r"printf 'Content-Length: 1\r\n\r\n?';", "cannot be read"),
        (EMPTY_REPLY, "cannot be used"),
    ],
)
async def test_a_server_that_hangs_or_babbles_is_stopped(project, monkeypatch, script, said):
    monkeypatch.setattr(pool, "SECONDS", 60 if script else 1)
    fake_tsc(project, f"{script} exec sleep 600")
    assert said in (await project.symbol("limit"))["basis"]
    await until(lambda: not servers(project))


@pytest.mark.parametrize(
    "rule",
    [
        {"tool": "mcp__code__edit"},
        {"tool": "mcp__code__edit", "arguments": {"edits[*].path": "tests/*"}},
        {"arguments": {"*": "*/user.py"}},
    ],
)
async def test_the_rules_for_edits_hold_for_a_rename(project, rule):
    project.write(FILES)
    project.host.home.config.write_text(tomlkit.dumps({"policy": {"rules": [rule | {"decision": "deny"}]}}))
    project.host.core.settings.reload_or_refuse()
    assert (await project.refusal("total", "sum_of")).code == "denied"
    assert project.read(*FILES) == FILES


async def test_a_servers_messages_do_not_quote_a_withheld_file(project):
    user = "import keys, typing\nclass D(typing.TypedDict):\n    decoy: int\ndef f(d: D): d[keys.KEY]\n"
    project.write({"keys.py": 'import typing\nKEY: typing.Final = "decoy"\n', "user.py": user})
    assert '"decoy"' in (await project.refusal("decoy", "other")).message
    rule = {"arguments": {"*": "*/keys.py"}, "decision": "deny"}
    project.host.home.config.write_text(tomlkit.dumps({"policy": {"rules": [rule]}}))
    project.host.core.settings.reload_or_refuse()
    refusal = await project.refusal("decoy", "other")
    assert "user.py:4" in refusal.message and "decoy" not in refusal.message
    assert "withholds 1 file" in await project.rename("f", "g")


async def test_a_rename_may_not_reach_a_guarded_file(project):
    project.write(FILES | {".claude/hook.py": "from lib import total\n"})
    assert (await project.refusal("total", "sum_of")).code == "protected_path"
    assert project.read(*FILES) == FILES
