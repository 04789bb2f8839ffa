"""A deny holds from the moment it is saved, even if the rest of its file does not count yet."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from keelson_mcp import Refusal
from keelson_mcp.settings.salvage import salvage_policy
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
    bench.host.trust.grant(bench.caller().project, "")
    return bench.project / ".keelson/config.toml"


async def test_a_deny_holds_beside_an_error_and_its_caller_hears_of_that(bench, config):
    for fault, text in BROKEN.items():
        config.write_text(text)
        bench.host.settings.reload()
        with pytest.raises(Refusal, match=f"denied.*has an error.*{config}"):
            await bench.call(path="a")
        assert await bench.call(LOOK), fault
    config.write_text("")
    assert await bench.call(path="a")


async def test_a_deny_that_cannot_be_read_denies_every_tool_but_no_act(bench, config):
    config.write_text(f'[policy]\ndeny = [\n  "mcp__x__*"\n  "{TOUCH}"\n]')
    with pytest.raises(Refusal, match="not valid TOML"):
        await bench.call(LOOK)
    assert await bench.act("approval_list") == {"approvals": []}


async def test_an_edit_of_a_trusted_project_restricts_at_once_and_lifts_nothing(bench):
    (path := bench.project / ".keelson/config.toml").parent.mkdir()
    path.write_text(f"{RULE}unless_allowed = true\n")
    bench.host.trust.grant(bench.caller().project, path.read_text())
    assert await bench.call(LOOK)
    path.write_text(f'[policy]\ndeny = ["{LOOK}"]\n{RULE.replace("deny", "allow")}{path.read_text()}')
    with pytest.raises(Refusal, match="denied by the pattern"):
        await bench.call(LOOK)
    with pytest.raises(Refusal, match="as it was last trusted"):
        await bench.call()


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
