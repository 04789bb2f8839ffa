"""A deny holds from the moment it is saved, even if the rest of its file does not count yet."""

import pytest
import tomlkit
from hypothesis import given
from hypothesis import strategies as st

from keelson_mcp import Refusal
from keelson_mcp.settings.broken_config import salvage_policy
from tests.support.keelson import child
from tests.support.policies import TOUCH

LOOK = "mcp__files__look"
DENY = f'[policy]\ndeny = ["{TOUCH}"]\n'
RULE = f'[[policy.rules]]\ndecision = "deny"\ntool = "{TOUCH}"\n'
BROKEN = {
    "another table": f"[results]\nmax_byte = 1\n{DENY}",
    "syntax above": f'[host]\nidle_minutes = "1\n{RULE}',
    "open list above": f"[expose]\nhide = [\n{DENY}",
    "syntax below": f"{DENY}what is this\n[broken",
    "unknown key": f'{RULE}reasn = "x"',
    "misspelled condition": RULE.replace("tool =", "tools ="),
    "misspelled decision": RULE.replace("deny", "Denied"),
    "misspelled table": DENY.replace("policy", "polcy"),
    "no table": f'deny = ["{TOUCH}"]',
    "single brackets": RULE.replace("[[", "[").replace("]]", "]"),
    "open header": RULE.replace("]]", "]"),
    "table twice": f'[policy]\ndeny = ["mcp__x__*"]\n{DENY}',
    "agent's spelling": DENY.replace(TOUCH, f"mcp__keelson__{TOUCH}"),
    "unreadable condition": f"{RULE}caller = client",
    "nested table": '[[policy.rules]]\ndecision = "deny"\n[policy.rules.arguments]\npath = "a"\n[broken',
    "faulty allow": f'[[policy.rules]]\ndecision = "allow"\nxyz = "a"\n{RULE}unless_allowed = true',
}


@pytest.fixture(params=["home", "project"])
async def config(request, bench):
    if request.param == "home":
        return bench.host.home.config
    (bench.project / ".keelson").mkdir()
    bench.host.core.trust.grant(bench.caller().project, "")
    return bench.project / ".keelson/config.toml"


async def test_a_deny_holds_beside_an_error_and_its_caller_is_told_of_the_error(bench, config):
    for fault, text in BROKEN.items():
        config.write_text(text)
        bench.host.core.settings.reload()
        with pytest.raises(Refusal, match=f"denied.*has an error.*{config}"):
            await bench.call(path="a")
        assert await bench.call(LOOK), fault
    config.write_text("")
    assert await bench.call(path="a")


async def test_a_deny_that_cannot_be_read_denies_every_tool_but_no_operator_command(bench, config):
    config.write_text(f'[policy]\ndeny = [\n  "mcp__x__*"\n  "{TOUCH}"\n]')
    with pytest.raises(Refusal, match="not valid TOML"):
        await bench.call(LOOK)
    assert await bench.command("approval_list") == {"approvals": []}


async def test_an_edit_of_a_trusted_project_restricts_at_once_and_lifts_nothing(bench):
    (path := bench.project / ".keelson/config.toml").parent.mkdir()
    path.write_text(f"{RULE}unless_allowed = true\n")
    bench.host.core.trust.grant(bench.caller().project, path.read_text())
    assert await bench.call(LOOK)
    path.write_text(f'[policy]\ndeny = ["{LOOK}"]\n{RULE.replace("deny", "allow")}{path.read_text()}')
    with pytest.raises(Refusal, match="denied by the pattern"):
        await bench.call(LOOK)
    with pytest.raises(Refusal, match="as it was last trusted"):
        await bench.call()


SERVER = tomlkit.dumps({"servers": {"s": child("snippet_server.py")}})
TYPO = "\n[results]\nmax_byte = 1\n"


def server_with(**keys):
    return tomlkit.dumps({"servers": {"s": child("snippet_server.py") | keys}})


async def use_server(bench):
    return await bench.call("mcp__s__run", code="r = 1")


async def test_every_other_way_to_deny_holds_beside_an_error(bench):
    config, here, elsewhere = bench.host.home.config, str(bench.project), str(bench.host.home.root)
    denying = [
        server_with(enabled=False),
        server_with(enable="no"),
        server_with(disabled_tools=["r*"]),
        server_with(disable_tools="run"),
        server_with(disabled_tools=[1]),
        server_with(tools=["other"]),
        server_with(tools=[]),
        server_with(enabled_tools=["other"]),
        server_with(projects=[elsewhere]),
        server_with(except_projects=[here]),
        server_with(sandbox={"network": False}),
        f'{SERVER}[expose]\nhide = ["mcp__s__run"]',
        f"{SERVER}[expose]\nread_only = true",
    ]
    harmless = [
        SERVER,
        server_with(enabled=True, disabled_tools=["other"], tools=["run"], timeot=1),
        server_with(enabled_tools=["run"], projects=[here], except_projects=[elsewhere]),
    ]
    config.write_text(SERVER)
    assert await use_server(bench)
    for error in (TYPO, "\n[broken"):
        for text in denying:
            config.write_text(text + error)
            bench.host.core.settings.reload()
            with pytest.raises(Refusal, match=r"denied.*see (servers\.s|expose)\..*has an error"):
                await use_server(bench)
            assert await bench.call(LOOK), text
        for text in harmless:
            config.write_text(text + error)
            bench.host.core.settings.reload()
            assert await use_server(bench), text


@pytest.mark.parametrize("error", [TYPO, "\n[broken"])
async def test_a_removed_server_and_a_narrowed_grant_hold_beside_an_error(bench, error):
    config, grants = bench.host.home.config, '[ribs.relay]\nmay_call = ["mcp__files__*"]\n'
    rest = "[ledger]\nmax_mb = 1\n"
    config.write_text(SERVER + grants + rest)
    assert await use_server(bench)
    config.write_text(grants + rest + error)
    with pytest.raises(Refusal, match=r"denied.*servers\.s was removed.*has an error"):
        await use_server(bench)
    assert await bench.call(TOUCH, "rib:relay")
    for narrowed in ("", "[ribs.relay]\n", grants.replace("*", "look")):
        config.write_text(SERVER + narrowed + rest + error)
        with pytest.raises(Refusal, match=r"denied.*see ribs\.relay\.may_call.*has an error"):
            await bench.call(TOUCH, "rib:relay")
        assert await bench.call(TOUCH) and await use_server(bench)
    assert await bench.call(LOOK, "rib:relay")
    config.write_text(error)  # Nothing of the config is left, so this is no edit of it.
    assert await use_server(bench) and await bench.call(TOUCH, "rib:relay")


@pytest.mark.parametrize("error", ["", TYPO])
async def test_a_tool_that_an_edit_of_a_trusted_project_disables_is_gone(bench, error):
    (path := bench.project / ".keelson/config.toml").parent.mkdir()
    path.write_text(SERVER)
    bench.host.core.trust.grant(bench.caller().project, SERVER)
    assert await use_server(bench)
    path.write_text(server_with(disabled_tools=["run"]) + error)
    with pytest.raises(Refusal, match=r"\.keelson"):
        await use_server(bench)


PIECES = [
    "[",
    "]",
    "[[",
    "]]",
    "policy",
    ".",
    "rules",
    "deny",
    "tool",
    "=",
    '"a"',
    '"',
    "1",
    "{}",
    "\n",
    "\n",
]


@given(st.lists(st.sampled_from([*PIECES, DENY, RULE, "[policy]\n"])).map("".join))
def test_no_text_above_it_hides_a_deny(text):
    if '"""' not in text:
        policy = salvage_policy(f"{text}\n{DENY}")
        assert TOUCH in policy.deny or "*" in policy.deny
