import re
import tomllib
from pathlib import Path

import pytest
import tomlkit

from keelson_mcp import Refusal
from keelson_mcp.contract.json import text_of
from keelson_mcp.contract.tool import Call
from keelson_mcp.features.agents.connect.supported_agents import NAME
from keelson_mcp.settings.loader import parse_config
from keelson_mcp.tools.policy import argument_match
from tests.support.features import runs_of
from tests.support.keelson import child
from tests.support.policies import TOUCH

GUIDE = Path(__file__).parents[3] / "docs" / "policies.md"
EXAMPLES = re.findall(r"```toml\n(.*?)```", GUIDE.read_text(), re.S)
LOOK = "mcp__files__look"
REST = {"decision": "deny", "unless_allowed": True}


def deny(**conditions):
    return {"decision": "deny", **conditions}


def allow(**conditions):
    return {"decision": "allow", **conditions}


async def said(work):
    try:
        result = await work
    except Refusal as refusal:
        return str(refusal)
    return result if isinstance(result, str) else text_of(result)


async def runs(work):
    text = await said(work)
    assert text in ("touched", "seen") or "is denied by" in text, text
    return text in ("touched", "seen")


async def every_way(bench, actor, path):
    tools = (TOUCH, "mcp__flow__step", "mcp__relay__on")
    return [*[await said(bench.call(t, actor, path=path)) for t in tools], await bench.turn(actor, path=path)]


async def test_one_rule_holds_for_a_client_a_node_a_rib_and_a_model(bench):
    bench.configure(deny(tool=TOUCH, arguments={"path": ".env"}, reason="It holds keys."))
    assert await every_way(bench, "client:codex", "notes") == ["touched"] * 4
    for told in await every_way(bench, "client:codex", "a/../.env"):
        assert f"{TOUCH} is denied by rule 1 in config.toml: It holds keys. Do without" in told
    assert bench.touched == ["notes"] * 4
    query = "SELECT actor FROM ledger WHERE name = ? AND status = 'denied' ORDER BY id"
    actors = [actor for (actor,) in bench.host.core.ledger.db.execute(query, (TOUCH,))]
    assert actors == ["client:codex", "workflow:step", "rib:relay", "model:eager"]


async def test_a_caller_gains_nothing_by_having_another_call(bench):
    bench.configure(allow(caller="workflow:*"), REST | {"tool": TOUCH, "caller": "client:Claude*"})
    assert all("denied by rule 2" in told for told in await every_way(bench, "client:claude-code", "x"))
    assert await every_way(bench, "client:codex", "x") == ["touched"] * 4


async def test_expose_and_may_call_reach_into_runs_and_turns(bench):
    bench.configure(expose={"hide": [TOUCH]})
    direct, node, rib, model = await every_way(bench, "client:codex", "x")
    assert "Unknown tool" in direct and "hidden from agents" in node and "hidden from agents" in model
    assert rib == "touched"
    bench.configure(expose={"read_only": True}, ribs={"relay": {"may_call": ["mcp__flow__step"]}})
    assert "hidden from agents" in await bench.turn()
    assert f"not granted {TOUCH}" in await said(
        bench.call("mcp__relay__on", "operator:cli", tool="mcp__flow__step")
    )
    assert f"not granted {TOUCH}" in await bench.turn("rib:relay")
    assert bench.touched == ["x"]


@pytest.mark.parametrize(("starter", "resumer"), [("operator:cli", "client:a"), ("client:a", "operator:cli")])
async def test_a_resumed_run_is_bound_by_its_starter_and_its_resumer(bench, starter, resumer):
    bench.configure(deny(tool=TOUCH))
    await bench.call("mcp__flow__step", starter, path="x")
    bench.configure(deny(tool=TOUCH, caller="client:*"))
    [run] = runs_of(bench.host).list(bench.caller())
    runs_of(bench.host).resume(run.id, Call("", {}, bench.caller(resumer)))
    assert "made for client:a" in (await runs_of(bench.host).wait(run.id, None)).nodes[0].error


async def test_an_allow_lifts_only_a_later_rule_that_says_so(bench):
    for rules, touch, look in [
        ([allow(tool=LOOK), REST], False, True),
        ([allow(capability="read"), REST], False, True),
        ([allow(), deny(capability="write"), REST], False, True),
        ([REST | {"tool": LOOK}, allow(), REST], True, False),
        ([{"decision": "ask"}, deny()], False, False),
    ]:
        bench.configure(*rules)
        assert (await runs(bench.call()), await runs(bench.call(LOOK))) == (touch, look), rules
    bench.configure(allow(), REST, policy={"deny": [TOUCH]})
    assert not await runs(bench.call())


async def test_a_project_tightens_and_cannot_loosen(bench):
    (config := bench.project / ".keelson" / "config.toml").parent.mkdir()
    config.write_text(tomlkit.dumps({"policy": {"rules": [allow(tool=TOUCH), REST], "ask_timeout": 9999}}))
    assert await runs(bench.call(LOOK))
    bench.host.core.trust.grant(bench.caller().project, config.read_text())
    assert "rule 2 in the project's" in await said(bench.call(LOOK))
    bench.configure(REST)
    assert not await runs(bench.call())
    bench.configure({"decision": "ask"}, policy={"ask_timeout": 0.01})
    assert "within 0.01 s" in await said(bench.call())


async def test_rules_by_project_and_by_finding(bench):
    for folder, applies in [
        (bench.project, True),
        (bench.project.parent, True),
        (f"{bench.project}2", False),
    ]:
        bench.configure(deny(project=str(folder)))
        assert await runs(bench.call()) != applies
    bench.configure(deny(finding="suppression"))
    for found, passes in [((), True), (("empty_handler",), True), (("suppression",), False)]:
        assert (
            await runs(bench.host.core.executor.call(Call(TOUCH, {}, bench.caller(), findings=found)))
            == passes
        )


async def test_a_path_is_denied_however_it_is_spelled(bench):
    (bench.project / "link").symlink_to(".env")
    top, key = bench.project, Path.home() / ".no-such" / "key"
    bench.configure(deny(arguments={"edits[*].path": [".env", "~/.no-such/*"]}))
    spellings = [
        ".env",
        "./.env",
        "a/../.env",
        "../project/.env",
        f"/{top}//.env/",
        "link",
        "a/../" * 2000 + ".env",
    ]
    for path in [*spellings, f"file://{top}/%2Eenv", str(key), "~/x/../.no-such/key"]:
        assert not await runs(bench.call(edits=[{"path": "fine"}, {"path": path}])), path
    for edits in [[{"path": ".env.example"}, {"path": "a\0\ud800"}], [], [{"new": ".env"}], "x"]:
        assert await runs(bench.call(edits=edits)), edits


async def test_an_allow_needs_every_value_and_the_real_path(bench):
    (bench.project / "src").mkdir()
    (bench.project / "src" / "out").symlink_to("..")
    bench.configure(allow(arguments={"edits[*].path": ["src/*", "https://example.com/docs/*"]}), REST)
    for path in ["src/a", "./src/a", f"{bench.project}/src/a", "x/../src/a", "https://example.com/docs/a"]:
        assert await runs(bench.call(edits=[{"path": path}])), path
    for other in [
        {"path": "src/../.env"},
        {"path": "src/out/.env"},
        {"path": "https://example.com/docs/%2E./a"},
        {},
    ]:
        assert not await runs(bench.call(edits=[{"path": "src/a"}, other])), other
    assert not await runs(bench.call(edits=[])) and not await runs(bench.call())


async def test_nested_values_regexes_and_any_argument(bench):
    rules = {"options.force": True}, {"path": {"regex": r"(a+)+\brm\b|^rm "}}, {"*": "*.pem"}
    bench.configure(*(deny(arguments=arguments) for arguments in rules))
    assert await runs(bench.call(options={"force": False}, path="a" * 100_000))
    for arguments in [{"options": {"force": True}}, {"path": "rm -r"}, {"edits": [{"x": ["k.pem"]}]}]:
        assert not await runs(bench.call(**arguments)), arguments


async def test_a_check_that_runs_out_of_time_denies(bench, monkeypatch):
    monkeypatch.setattr(argument_match, "BUDGET_SECONDS", -1)
    bench.configure(deny(arguments={"path": "x"}))
    assert "because a policy failed" in await said(bench.call(path="y"))


@pytest.mark.parametrize(
    ("rule", "told"),
    [
        (allow(tool=TOUCH), "rule 1 has no effect"),
        (deny(tool="git_push"), "mcp__\\*__git_push"),
        (deny(caller="claude*"), "KIND:NAME"),
        (deny(tools=TOUCH), "Did you mean tool"),
        (deny(tool=[]), "at least 1"),
        (deny(elicit=True), "only an ask"),
        (deny(arguments={"path": {"regex": "(?=a)"}}), "no lookaround"),
        (deny(arguments={"options": {"force": True}}), "quote a nested name"),
        (deny(arguments={"edits[0].path": "x"}), "name an argument"),
    ],
)
def test_a_rule_that_could_not_work_is_refused(rule, told):
    with pytest.raises(Refusal, match=told):
        parse_config(tomlkit.dumps({"policy": {"rules": [rule]}}), Path("config.toml"))


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("mcp__my_git", "mcp__my_git__*"),
        ("mcp__git__", "mcp__git__*"),
        (f"mcp__{NAME}__mcp__git__git_reset", "mcp__git__git_reset"),
        (f"mcp__{NAME}__mcp__git", "mcp__git__*"),
        (f"mcp__{NAME}__*", "*"),
        (f"mcp__{NAME}", "*"),
    ],
)
def test_an_agents_spelling_is_refused_with_the_right_one(written, meant):
    def config(pattern):
        return {
            "policy": {"deny": [pattern], "rules": [deny(tool=pattern)]},
            "expose": {"hide": [pattern], "favourites": [pattern]},
            "ribs": {"a": {"may_call": [pattern]}},
        }

    with pytest.raises(Refusal) as refused:
        parse_config(tomlkit.dumps(config(written)), Path("config.toml"))
    assert refused.value.message.count(f"write {meant!r}") == 5
    assert parse_config(tomlkit.dumps(config(meant)), Path("config.toml")).policy.deny == [meant]


def test_a_mounted_host_may_have_the_name_that_agents_give_this_one():
    name = f"mcp__{NAME}__mcp__git__git_reset"
    config = {"servers": {NAME: {"command": "true"}}, "policy": {"deny": [name]}}
    assert parse_config(tomlkit.dumps(config), Path("config.toml")).policy.deny == [name]


def test_the_guides_examples_are_valid():
    assert EXAMPLES and all(parse_config(example, GUIDE).policy.rules for example in EXAMPLES)


async def test_the_guides_allow_list_passes_a_servers_read_only_tool(bench):
    example = tomllib.loads(EXAMPLES[1])
    servers = {"books": child("library_server.py", "books")}
    bench.configure(*example["policy"]["rules"], policy={"ask_timeout": 0.01}, servers=servers)
    assert (await bench.call("mcp__books__link", "model:eager"))["content"][0]["name"] == "link"
    assert "nobody approved" in await said(bench.call("mcp__books__touch", "model:eager"))
