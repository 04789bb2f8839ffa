"""The protocol's official conformance suite, run through the host against a confined stdio child."""

import json
import re
import subprocess

import pytest

from tests.support.keelson import child
from tests.support.observe import recorded, server_status
from tests.support.programs import NODE_MODULES, node, npm_program
from tests.support.wire import HANDSHAKE, STATELESS

REQUIREMENTS = NODE_MODULES / "@modelcontextprotocol" / "conformance" / "requirements"
COUNTS = {HANDSHAKE: 32, STATELESS: 49}
NO_VERDICT = {
    "tasks-status-notifications",  # The suite skips it for every server.
    "server-sse-polling",  # It checks nothing when a quick reply comes as plain JSON.
}


def scenarios_of(revision):
    """Those that the revision requires, and those that the suite runs for it without scoring them."""
    listed = (REQUIREMENTS / f"{revision}.yaml").read_text(encoding="utf-8")
    required = re.search(r"^server:\n((?:  - .+\n)+)", listed, re.MULTILINE)[1].split()[1::2]
    unscored = re.findall(r"scenario: (.+)\n +leg: server", listed)
    return [scenario for scenario in required + unscored if scenario not in NO_VERDICT]


def shortcomings(results, scenario):
    """Stricter than the suite's own verdict: a warning counts, and so does a check that it skipped."""
    (report,) = results.glob(f"server-{scenario}-[0-9][0-9][0-9][0-9]-*/checks.json")
    checks = [check for check in json.loads(report.read_bytes()) if check["status"] != "INFO"]
    assert checks, f"{scenario} checked nothing"
    return [
        f"{scenario}: {check['status']} {check['id']}: {check.get('errorMessage') or check.get('details')}"
        for check in checks
        if check["status"] != "SUCCESS"
    ]


def run_suite(keelson, url, revision, results):
    results.mkdir()
    suite = [node(22), npm_program("conformance")]
    done = subprocess.run(
        [*suite, "server", "--url", url, "--requirements", revision, "--output-dir", results],
        env=keelson.env,
        cwd=results,
        capture_output=True,
        encoding="utf-8",
        timeout=110,
    )

    scenarios = scenarios_of(revision)
    assert len(scenarios) == COUNTS[revision]
    problems = [problem for scenario in scenarios for problem in shortcomings(results, scenario)]
    assert not problems, "\n".join(problems)
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr


@pytest.mark.timeout(240)
@pytest.mark.parametrize("order", [(HANDSHAKE, STATELESS), (STATELESS, HANDSHAKE)], ids=" then ".join)
def test_every_server_scenario_passes(keelson, tmp_path, order):
    # The suite has no way to send a token.
    keelson.configure({"fixture": child("conformance_server.py")}, http={"require_token": False})
    keelson.data("start")
    url = f"{keelson.data('status')['url']}/api/mcp/servers/fixture"

    for revision in order:
        run_suite(keelson, url, revision, tmp_path / revision)

    assert recorded(keelson, "mcp__fixture__test_simple_text")[0]["status"] == "ok"
    assert keelson.data("ledger", "verify")["ok"]
    wire = keelson.connect("--only", "fixture")
    wire.call("test_simple_text")
    processes = server_status(keelson, "fixture")["processes"]
    assert processes and all(process["enforcement"]["confined"] for process in processes)
