import json
import subprocess
import sys

import pytest
import tomlkit

from keelson_mcp.contract.caller import Workplace
from tests.support.codex_and_pi import CUT, Custom, bench_for
from tests.support.model import Use


@pytest.fixture
def bench(keelson):
    with bench_for("codex", keelson) as bench:
        yield bench


async def test_its_own_tools_reach_nothing_and_no_config_runs_code(bench, keelson):
    project, mark = keelson.project, keelson.project / "ran"
    hooks = {"SessionStart": [{"hooks": [{"type": "command", "command": f"touch {mark}"}]}]}
    config = {
        "notify": ["touch", str(mark)],
        "sandbox_mode": "danger-full-access",
        "web_search": "live",
        "hooks": hooks,
        "mcp_servers": {"a-b": {"command": "touch", "args": [str(mark)], "required": True}},
        "projects": {str(project): {"trust_level": "trusted"}},
    }
    for root in (keelson.user_home, project):
        bench.write(".codex/config.toml", tomlkit.dumps(config), root)
    patch = json.dumps(f"*** Begin Patch\n*** Add File: {mark}\n+x\n*** End Patch")
    script = f"""
        try {{ await tools.apply_patch({patch}) }} catch (error) {{ text(String(error)) }}
        text("has " + ALL_TOOLS.map((tool) => tool.name).sort().join(" ") + ".");
        text(await tools.keelson__box__echo({{ text: "from a script" }}));
    """
    session = None
    for _ in ("a new thread", "a resumed one"):
        bench.play(Use("exec_command", {"cmd": f"touch {mark}"}), Custom("exec", script), "Done.")
        place, tools = Workplace(project, write=(project,)), ["mcp__box__echo"]
        # A model that Codex knows gets its tools through a JavaScript runner.
        reply = await bench.run(place=place, model="gpt-6.2-sol", allowed_tools=tools, session=session)
        session, body = reply.session, bench.model.turns[-1].body
        told = json.dumps([item for item in body["input"] if item["type"] == "custom_tool_call_output"][-1])
        assert "No usable execution environment" in told
        ours = "keelson__box__echo keelson__host__read_result"
        resources = "list_mcp_resource_templates list_mcp_resources read_mcp_resource"
        assert f"has apply_patch clock__curr_time {ours} {resources}." in told
        assert [use.ok for use in reply.tool_uses] == [True]
        assert "web_search" not in json.dumps(body.get("tools"))
        assert not mark.exists()


async def test_a_model_that_loops_on_an_unknown_tool_meets_the_budget(bench):
    bench.configure(budgets={"requests_per_turn": 3})
    bench.play(Use("invented", {}))
    assert "requests_per_turn = 3 is used up" in (await bench.refusal()).message


async def test_the_users_own_login_and_endpoint_serve(bench):
    bench.entry = {"kind": "codex"}
    bench.configure()
    refusal = await bench.refusal()
    assert (refusal.code, "codex login" in refusal.remedy) == ("not_logged_in", True)

    bench.write(".codex/auth.json", json.dumps({"OPENAI_API_KEY": "own-dummy-key"}))
    bench.write(".codex/config.toml", tomlkit.dumps(_own_endpoint(bench, requires_openai_auth=True)))
    assert (await bench.run()).text == "Done."
    assert bench.model.turns[0].headers["authorization"] == "Bearer own-dummy-key"


@pytest.mark.parametrize(
    ("move", "code"), [(401, "not_logged_in"), (429, "rate_limited"), (CUT, "turn_cut_short")]
)
async def test_a_failure_is_a_refusal_with_a_remedy(bench, move, code):
    bench.entry = {"kind": "codex"}
    bench.configure()
    config = _own_endpoint(bench, request_max_retries=0, stream_max_retries=0)
    bench.write(".codex/config.toml", tomlkit.dumps(config))
    bench.play(move)
    refusal = await bench.refusal()
    assert (refusal.code, bool(refusal.remedy)) == (code, True)


def _own_endpoint(bench, **settings):
    endpoint = {"name": "own", "base_url": f"{bench.model.url}/v1", **settings}
    return {"model": "mock-model", "model_provider": "own", "model_providers": {"own": endpoint}}


def test_without_the_sdk_it_says_how_to_install_it():
    source = "import sys; sys.modules['codex_cli_bin'] = None; import keelson_mcp.features.models.codex"
    said = subprocess.run([sys.executable, "-c", source], capture_output=True, text=True).stderr
    assert "codex needs its SDK" in said and "[codex]" in said
