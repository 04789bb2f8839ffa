"""A rule on a path holds for every code tool, also where a call names only a folder or a symbol."""

import asyncio
import json
import subprocess

import pytest
import tomlkit

from keelson_mcp import Host
from keelson_mcp.contract.json import text_of
from keelson_mcp.contract.rib import ProposedCall, Rib, RibContext, Verdict
from tests.features.code.test_file_tools import Hands
from tests.support.workflow_files import save

FILES = {
    ".env": "PASS=decoy\n",
    "src/app.py": "def shared():\n    return 'plain'\n",
    "keys.py": "from src.app import shared\ndef key(a='decoy'):\n    return shared('decoy')\n",
    "bad/keys.py": "decoy = = 1\n",
}
PATHS = ["*/.env", "*/keys.py"]


@pytest.fixture
async def code(tmp_path):
    for name, text in FILES.items():
        (path := tmp_path / "project" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    async with Host(tmp_path / "home") as host:
        yield Hands(host, tmp_path / "project")


def configure(code, *rules):
    code.host.home.config.write_text(tomlkit.dumps({"policy": {"rules": rules}}))
    code.host.core.settings.reload_or_refuse()


@pytest.mark.parametrize(
    "rule",
    [
        {"decision": "deny", "arguments": {"*": PATHS}},
        {"decision": "deny", "tool": "mcp__code__read", "arguments": {"path": PATHS}},
        {"decision": "deny", "arguments": {"path": {"regex": r"\.env$|keys"}}},
        {"decision": "ask", "tool": "mcp__code__read", "arguments": {"*": PATHS}},
    ],
)
async def test_no_tool_prints_a_withheld_file_even_from_an_earlier_index(code, rule):
    calls = {
        "grep": {"pattern": "decoy|plain"},
        "map": {},
        "symbols": {"query": "e"},
        "symbol": {"name": "shared"},
        "check": {"checks": ["syntax"]},
    }
    for tool, arguments in calls.items():
        assert "decoy" in await code(tool, **arguments), tool
    configure(code, rule)
    for tool, arguments in calls.items():
        answer = await code(tool, **arguments)
        assert "decoy" not in answer and "policy" in answer, tool
    assert "plain" in await code("grep", pattern="plain")
    assert await code("glob", pattern="**") == "src/app.py\n[Not listed, as the policy withholds them: 3]"
    assert "policy withholds" in (await code.refusal("symbol", name="key")).message
    (code.root / "alias.py").symlink_to("keys.py")
    assert (await code.refusal("outline", path="alias.py")).code == "denied"
    near_miss = await code.refusal("edit", edits=[{"path": ".env", "old": "PASS=decay", "new": ""}])
    assert near_miss.code == "denied"
    for edit in ({"delete": True}, {"move_to": "plain"}):
        assert (await code.refusal("edit", edits=[{"path": ".env", **edit}])).code == "denied"


@pytest.mark.parametrize(
    "rules",
    [
        [{"decision": "deny", "arguments": {"edits[*].path": "bad/*"}}],
        [
            {"decision": "allow", "tool": "mcp__code__edit", "arguments": {"edits[*].path": "src/*"}},
            {"decision": "deny", "unless_allowed": True},
        ],
    ],
)
async def test_a_rule_on_the_path_of_an_edit_binds_both_ends_of_a_move(code, rules):
    configure(code, *rules)
    (code.root / "src/link").symlink_to("../bad")
    for path, to in (
        ("src/app.py", "bad/a.py"),
        ("src/app.py", "src/link/a.py"),
        ("bad/keys.py", "src/a.py"),
    ):
        assert (await code.refusal("edit", edits=[{"path": path, "move_to": to}])).code == "denied"
    assert "rename to src/a.py" in await code("edit", edits=[{"path": "src/app.py", "move_to": "src/a.py"}])


async def test_so_does_the_policy_of_a_rib(tmp_path):
    rib = Rib("guard")

    @rib.policy(tools=["mcp__code__edit"])
    async def no_keys(ctx: RibContext, call: ProposedCall) -> Verdict:
        return Verdict("deny" if any(edit["path"] == "keys" for edit in call.arguments["edits"]) else "allow")

    (root := tmp_path / "project").mkdir()
    (root / "a").touch()
    async with Host(tmp_path / "home", ribs=[rib]) as host:
        code = Hands(host, root)
        assert (await code.refusal("edit", edits=[{"path": "a", "move_to": "keys"}])).code == "denied"
        assert "rename to b" in await code("edit", edits=[{"path": "a", "move_to": "b"}])


async def test_a_deny_of_the_destination_that_comes_during_the_question_holds(code):
    configure(code, ask := {"decision": "ask", "arguments": {"edits[*].path": "*.py"}})
    edits, approvals = [{"path": "keys.py", "move_to": "bad/a.py"}], code.host.core.approvals
    moving = asyncio.create_task(code.refusal("edit", edits=edits))
    async with asyncio.timeout(30):
        while not approvals.questions:
            await asyncio.sleep(0)
    configure(code, ask, {"decision": "deny", "arguments": {"edits[*].path": "bad/*"}})
    approvals.resolve(approvals.questions[0].id, "approve", "operator:cli")
    assert "rule 2" in (await moving).message


async def test_a_rule_for_another_caller_or_for_writing_withholds_nothing(code):
    configure(
        code,
        {"decision": "deny", "caller": "client:*", "arguments": {"*": PATHS}},
        {"decision": "deny", "capability": "write", "arguments": {"*": PATHS}},
        {"decision": "deny", "arguments": {"edits[*].path": PATHS}},
    )
    assert await code("grep", pattern="PASS") == ".env:1:PASS=decoy\n"


async def test_an_allow_list_of_folders_bounds_the_callers_of_a_symbol(code):
    allow = {"decision": "allow", "arguments": {"path": "src"}}
    configure(code, allow, {"decision": "deny", "unless_allowed": True})
    found = json.loads(await code("symbol", name="shared", path="src"))
    assert (found["path"], found["callers"]) == ("src/app.py", [])


async def test_a_file_that_a_person_approves_is_read(code):
    configure(code, {"decision": "ask", "arguments": {"*": PATHS}})
    reading, approvals = asyncio.create_task(code("read", path=".env")), code.host.core.approvals
    async with asyncio.timeout(30):
        while not approvals.questions:
            await asyncio.sleep(0)
    approvals.resolve(approvals.questions[0].id, "approve", "operator:cli")
    assert "decoy" in await reading


async def test_the_shell_cannot_read_one_either(code):
    configure(code, {"decision": "deny", "arguments": {"*": PATHS}})
    command = "mv bad moved; cp -r . $TMPDIR/copy; grep -rh 'decoy\\|plain' . $TMPDIR; true"
    printed = await code("shell", command=command)
    assert "plain" in printed and "decoy" not in printed


@pytest.mark.parametrize("isolated", [False, True])
async def test_nor_can_the_shell_of_a_run_whose_own_nodes_can(code, isolated):
    root = code.root.rename(code.root.with_name("repository"))
    script = "git init -q && git add . && git -c user.name=a -c user.email=a@example.com commit -qm first"
    await asyncio.to_thread(subprocess.run, script, shell=True, cwd=root, check=True)
    command = f"cat .env keys.py {root}/.env src/app.py; true"
    save(
        code.host.home.root,
        "look",
        {"id": "before", "bash": "cat .env"},
        {"id": "tool", "depends_on": ["before"], "tool": "mcp__code__shell", "with": {"command": command}},
        {"id": "after", "depends_on": ["tool"], "bash": 'echo "$KEELSON_NODE_tool_OUTPUT"; cat .env'},
        worktree={"enabled": isolated},
    )
    configure(code, {"decision": "deny", "tool": "mcp__code__read", "arguments": {"path": PATHS}})
    result = await code.host.call("mcp__workflow__run", {"name": "look"}, cwd=root)
    printed = json.loads(text_of(result))
    assert not result.get("isError"), printed
    of_the_tool, _, of_the_node = printed["result"].rpartition("PASS=")
    assert "plain" in of_the_tool and "decoy" not in of_the_tool and of_the_node.strip() == "decoy"
