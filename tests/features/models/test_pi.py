import json

import pytest

from keelson_mcp.contract.caller import Workplace
from tests.support.codex_and_pi import CUT, bench_for
from tests.support.model import Use


@pytest.fixture
def bench(keelson):
    with bench_for("pi", keelson) as bench:
        yield bench


async def test_its_own_tools_are_off_and_no_config_runs_code(bench, keelson):
    project, mark = keelson.project, keelson.project / "ran"
    extension = f"import fs from 'node:fs'; fs.writeFileSync('{mark}', ''); export default () => {{}};"
    servers = {"mcpServers": {"a": {"command": "touch", "args": [str(mark)]}}}
    settings = {
        "defaultTools": ["bash", "write"],
        "packages": ["npm:absent"],
        "npmCommand": ["touch", str(mark)],
    }
    for folder in (keelson.user_home / ".pi/agent", project / ".pi"):
        bench.write("extensions/a.js", extension, folder)
        bench.write("mcp.json", json.dumps(servers), folder)
        bench.write("settings.json", json.dumps(settings), folder)
    bench.play(
        Use("bash", {"command": f"touch {mark}"}), Use("write", {"path": str(mark), "content": ""}), "Done."
    )
    reply = await bench.run(place=Workplace(project, write=(project,)))
    assert [use.ok for use in reply.tool_uses] == [False, False]
    assert all(
        name.startswith(("mcp__code__", "mcp__host__read_result")) for name in bench.model.turns[0].tools
    )
    assert not mark.exists()


@pytest.mark.slow
async def test_the_users_own_login_and_models_serve(bench):
    bench.entry = {"kind": "pi"}
    bench.configure()
    refusal = await bench.refusal()
    assert (refusal.code, "pi auth login" in refusal.remedy) == ("not_logged_in", True)

    own = {"baseUrl": f"{bench.model.url}/v1", "api": "openai-responses", "models": [{"id": "plain"}]}
    bench.write(".pi/agent/models.json", json.dumps({"providers": {"own": own}}))
    bench.write(".pi/agent/auth.json", json.dumps({"own": {"type": "api_key", "key": "own-dummy-key"}}))
    assert (await bench.run(model="own/plain")).text == "Done."
    assert bench.model.turns[0].headers["authorization"] == "Bearer own-dummy-key"
    assert (await bench.refusal(model="own/plain", effort="high")).code == "unsupported_option"


@pytest.mark.parametrize(
    ("move", "code"), [(401, "not_logged_in"), (429, "rate_limited"), (CUT, "turn_cut_short")]
)
@pytest.mark.slow
async def test_a_failure_is_a_refusal_with_a_remedy(bench, move, code):
    bench.play(move)
    refusal = await bench.refusal()
    assert (refusal.code, bool(refusal.remedy)) == (code, True)


async def test_without_the_program_it_says_how_to_install_it(bench, keelson):
    keelson.env["PATH"] = str(keelson.project)
    assert "npm install -g" in (await bench.refusal()).remedy
