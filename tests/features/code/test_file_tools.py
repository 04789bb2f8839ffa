"""The file and shell tools in a host: who has them, what they answer, and where they stop."""

import asyncio
import hashlib
import json
import os
import subprocess
import sys
from dataclasses import replace

import pytest

from keelson_mcp import Host, Refusal
from keelson_mcp.contract.caller import Workplace
from keelson_mcp.contract.json import text_of
from keelson_mcp.contract.tool import Call
from tests.support import workflow_files
from tests.support.claude_and_copilot import plant
from tests.support.gateway import Says, bench, says
from tests.support.waiting import is_running
from tests.support.workflow_runs import until

OURS = [f"mcp__code__{name}" for name in ("read", "glob", "grep", "shell", "edit", "undo")]


class Hands:
    def __init__(self, host, root):
        self.host, self.root = host, root
        self.caller = replace(host.caller(root), kind="model", place=Workplace(root, write=(root,)))

    async def __call__(self, tool, **arguments):
        return text_of(await self.host.core.executor.call(Call(f"mcp__code__{tool}", arguments, self.caller)))

    async def refusal(self, tool, **arguments):
        with pytest.raises(Refusal) as refused:
            await self(tool, **arguments)
        return refused.value


@pytest.fixture
async def code(tmp_path):
    (tmp_path / "project").mkdir()
    async with Host(tmp_path / "home") as host:
        yield Hands(host, tmp_path / "project")


async def test_read_gives_pages_and_a_hash_that_edit_and_undo_go_on_from(code):
    (code.root / "a").write_bytes(data := "one\r\ntwo\r\nthree".encode("utf-16"))
    hash = hashlib.sha256(data).hexdigest()
    page = f"[lines 2-2 of 3, read as utf-16-le, sha256 {hash}. Go on with offset=3.]\ntwo\n"
    assert await code("read", path="a", offset=2, limit=1) == page
    report = await code("edit", edits=[{"path": "a", "old": "two", "new": "2", "sha256": hash}])
    assert "@@ -1,3 +1,3 @@\n one\r\n-two\r\n+2\r\n" in report
    assert hash in await code("undo", id=report.split()[1])
    misspelled = {"path": "a", "old": "two", "new": "2", "hash": "0"}
    assert (await code.refusal("edit", edits=[misspelled])).code == "bad_arguments"


async def test_glob_and_grep(code):
    files = {".gitignore": "out/", "out/x.py": "hit", "a.py": "1\nhit\r\n3\nHIT\n5\n6\n", "s/b.ts": "hit"}
    plant(code.root, files | {"s/blob.py": "hit\0"})
    assert await code("glob", pattern="**/*.{py,ts}") == "a.py\ns/b.ts\ns/blob.py\n"
    assert await code("glob", pattern="*.py") == "a.py\n"
    assert await code("glob", pattern=f"{code.root}/out/*") == "out/x.py\n"
    assert await code("grep", pattern="^hit$") == "a.py:2:hit\ns/b.ts:1:hit\n"
    found = await code("grep", pattern="hit", glob="*.py", ignore_case=True, context=1)
    assert found == "a.py-1-1\na.py:2:hit\na.py-3-3\na.py:4:HIT\na.py-5-5\n"
    assert await code("grep", pattern="^$", path="a.py") == "No line matches.\n"
    for pattern in ("(?=x)", r"a\nb"):
        assert (await code.refusal("grep", pattern=pattern)).code == "bad_arguments"
    assert (await code.refusal("glob", pattern="../*")).code == "outside_project"
    assert (await code.refusal("grep", pattern="x", path="gone")).code == "unknown_file"


async def test_long_answers_say_that_they_are_cut(code):
    plant(code.root, {"many": "hit\n" * 50_000, "long": "a" * 500_000 + " needle!"})
    for answer, note in (
        (await code("grep", pattern="hit"), "more matches"),
        (await code("grep", pattern="(a+)+$|needle"), "needle! [line cut]"),
        (await code("read", path="long"), "Line 1 is cut"),
        (await code("read", path="many", limit=50_000), "Go on with offset"),
        (await code("shell", command="seq 900000"), "middle is cut"),
    ):
        assert note in answer and len(answer.encode()) <= 20_000
    assert answer.startswith("1\n2\n") and answer.endswith("\n900000\n")


async def test_the_shell_is_confined_to_its_place(code, tmp_path):
    (tmp_path / "private").write_text("not for it")
    assert await code("shell", command="echo a > f; cat f; echo b >&2; pwd") == f"a\nb\n{code.root}\n"
    assert "Permission denied" in (await code.refusal("shell", command="cat ../private")).message
    assert "syntax error" in (await code.refusal("shell", command="(")).message
    code.caller.place = Workplace(code.root)
    assert (await code.refusal("shell", command="echo b > f")).code == "exit_status"
    assert (await code.refusal("edit", edits=[{"path": "f", "old": "a", "new": "b"}])).code == "read_only"


async def test_no_process_outlasts_an_exit_a_timeout_or_a_cancel(code):
    detach, file = "setsid sleep 300 & echo $! | tee pid", code.root / "pid"
    assert not is_running(int(await code("shell", command=detach)))
    late = await code.refusal("shell", command=f"{detach}; wait", timeout=0.5)
    assert late.code == "timeout" and not is_running(int(file.read_text()))
    file.write_text("")
    task = asyncio.create_task(code("shell", command=f"{detach}; wait"))
    await until(file.read_text)
    task.cancel()
    await asyncio.gather(task, return_exceptions=True)
    assert not is_running(int(file.read_text()))


async def test_a_client_has_only_the_editor_however_it_asks(tmp_path):
    async with bench(tmp_path, expose={"catalog": "search"}) as it:
        client = replace(it.host.caller(it.folder), kind="client")
        assert {tool.spec.name for tool in it.host.core.registry.tools(client)} & set(OURS) == set(OURS[4:])
        shell = {"name": "mcp__code__shell", "arguments": {"command": "touch ran"}}
        for name, arguments in (shell.values(), ("mcp__host__call_tool", shell)):
            with pytest.raises(Refusal, match="mcp__code__shell"):
                await it.host.core.executor.call(Call(name, arguments, client))
        search = Call("mcp__host__search_tools", {"query": "code shell bash grep glob read"}, client)
        found = json.dumps(await it.host.core.executor.call(search))
        assert not any(name in found for name in OURS[:4]) and not (it.folder / "ran").exists()


async def test_the_built_ins_list_small(code):
    tools = code.host.core.registry.tools(code.caller)
    listed = [tool.spec.definition | {"name": tool.spec.name} for tool in tools]
    sizes = {each["name"]: len(json.dumps(each, separators=(",", ":"))) + 1 for each in listed}
    assert sum(sizes[name] for name in OURS) < 2700
    assert sum(sizes.values()) < 20_000


def test_boot_loads_no_editor_or_parser(tmp_path):
    script = (
        "import asyncio, sys; from keelson_mcp import Host\n"
        "async def main():\n async with Host(sys.argv[1]) as host: await host.tools()\n"
        "asyncio.run(main()); print(*sys.modules)"
    )
    loaded = subprocess.check_output([sys.executable, "-c", script, tmp_path], text=True).split()
    assert not {"re2", "tree_sitter", "keelson_mcp.code.files.workspace", "keelson_mcp.code.editor"} & set(
        loaded
    )


def uses(tool, **arguments):
    return Says(calls=[(f"mcp__code__{tool}", json.dumps(arguments))])


FIX = uses("edit", edits=[{"path": "a.txt", "old": "wrong", "new": "right"}])


async def test_a_gateway_model_in_a_run_has_file_tools_and_the_runs_grants(tmp_path):
    shell = uses("shell", command='cat a.txt > "$ARTIFACTS_DIR/copy"; echo "$GRANTED"')
    answers = uses("read", path="a.txt"), FIX, shell, says("Done.")
    async with bench(tmp_path, *answers, workflows={"env": {"GRANTED": "to runs"}}) as it:
        plant(it.folder, {"a.txt": "wrong"})
        check = {"tool": "mcp__code__shell", "with": {"command": 'cp "$ARTIFACTS_DIR/copy" back'}}
        nodes = {"id": "fix", "prompt": "Go."}, {"id": "check", "depends_on": ["fix"], **check}
        workflow_files.save(it.host.home.root, "fix", *nodes)
        result = await it.host.call("mcp__workflow__run", {"name": "fix"}, cwd=it.folder)
        assert it.server.results[0].endswith("]\nwrong") and it.server.results[2] == "to runs\n"
        assert (it.folder / "back").read_text() == "right", result
        assert ("mcp__code__edit", "ok") in it.outcomes


@pytest.mark.parametrize("write", [False, True])
async def test_a_chat_reads_and_writes_only_when_allowed(tmp_path, write):
    answers = uses("grep", pattern="wr"), FIX, uses("shell", command="touch ran"), says("Done.")
    async with bench(tmp_path, *answers) as it:
        plant(it.folder, {"a.txt": "wrong"})
        operator = replace(it.host.caller(it.folder), kind="operator")
        await it.host.core.executor.call(
            Call("mcp__host__chat_turn", {"text": "Go.", "write": write}, operator)
        )
        offered = {tool["function"]["name"] for tool in it.server.bodies[0]["tools"]}
        assert offered & set(OURS) == set(OURS if write else OURS[:3])
        assert it.server.results[0] == "a.txt:1:wrong\n"
        assert (it.folder / "a.txt").read_text() == ("right" if write else "wrong")
        assert os.path.exists(it.folder / "ran") == write
