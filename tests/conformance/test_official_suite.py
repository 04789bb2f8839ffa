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


def required_scenarios(revision):
    listed = (REQUIREMENTS / f"{revision}.yaml").read_text(encoding="utf-8")
    return re.search(r"^server:\n((?:  - .+\n)+)", listed, re.MULTILINE)[1].split()[1::2]


def task_scenarios(revision):
    """The suite runs these without scoring them. It skips `tasks-status-notifications` for every server."""
    listed = (REQUIREMENTS / f"{revision}.yaml").read_text(encoding="utf-8")
    return re.findall(r"scenario: (tasks-(?!status-notifications).+)", listed)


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


@pytest.mark.parametrize(("revision", "count"), [(HANDSHAKE, 30), (STATELESS, 37 + 9)])
def test_every_required_server_scenario_passes(keelson, tmp_path, revision, count):
    suite = [node(22), npm_program("conformance")]
    # The suite has no way to send a token.
    keelson.configure({"fixture": child("conformance_server.py")}, http={"require_token": False})
    keelson.data("start")
    url = f"{keelson.data('status')['url']}/api/mcp/servers/fixture"

    done = subprocess.run(
        [*suite, "server", "--url", url, "--requirements", revision, "--output-dir", tmp_path],
        env=keelson.env,
        cwd=tmp_path,
        capture_output=True,
        encoding="utf-8",
        timeout=110,
    )

    scenarios = required_scenarios(revision) + task_scenarios(revision)
    assert len(scenarios) == count
    problems = [problem for scenario in scenarios for problem in shortcomings(tmp_path, scenario)]
    assert not problems, "\n".join(problems)
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr
    assert recorded(keelson, "mcp__fixture__test_simple_text")[0]["status"] == "ok"
    assert keelson.data("ledger", "verify")["ok"]
    wire = keelson.connect("--only", "fixture")
    wire.call("test_simple_text")
    processes = server_status(keelson, "fixture")["processes"]
    assert processes and all(process["enforcement"]["confined"] for process in processes)
