"""The official suite's client scenarios, with the host as the client.

The suite starts all of a revision's scenarios at once. Each becomes a server of one host, and the test
plays the agent that calls it and the user who logs in.
"""

import contextlib
import json
import os
import socket
import subprocess
import sys
from pathlib import Path
from unittest import mock

import httpx2
import pytest
import yaml

from keelson_mcp.cli.host_client import HostClient
from keelson_mcp.contract.refusal import Refusal
from tests.support.programs import NODE_MODULES, node, npm_program
from tests.support.waiting import PATIENCE_S
from tests.support.wire import HANDSHAKE, STATELESS

REQUIREMENTS = NODE_MODULES / "@modelcontextprotocol" / "conformance" / "requirements"
EXTENSIONS = ["auth/client-credentials-basic", "auth/client-credentials-jwt"]
REFUSED = {
    "auth/scope-retry-limit": "needs the scopes",
    "auth/resource-mismatch": "oauth.resource",
    "auth/iss-supported-missing": "no iss",
    "auth/iss-wrong-issuer": "iss is not",
    "auth/iss-unexpected": "iss is not",
    "auth/iss-normalized": "iss is not",
    "auth/metadata-issuer-mismatch": "oauth.allow_issuer_mismatch",
}
"""The scenarios whose login must fail, and words of the refusal."""
SECOND_LOGIN = ("auth/scope-step-up", "auth/authorization-server-migration")
SAMPLES = {"string": "text", "number": 2, "integer": 2, "boolean": True}


@contextlib.contextmanager
def running_suite(keelson, revision, count, results):
    """Yields the scenarios by name. On leaving, the suite judges them and writes its results."""
    with socket.create_server(("127.0.0.1", 0)) as listener, (results / "suite.log").open("w") as log:
        listener.settimeout(PATIENCE_S)
        script = Path(__file__).with_name("hand_over.py")
        command = f"{sys.executable} -IS {script} {listener.getsockname()[1]}"
        options = ["--requirements", revision, "--timeout", "300000", "--output-dir", results]
        suite = [node(22), npm_program("conformance"), "client", "--command", command, *options]
        process = subprocess.Popen(suite, env=keelson.env, cwd=results, stdout=log, stderr=log)
        try:
            with contextlib.ExitStack() as waiting:
                scenarios = {}
                for _ in range(count):
                    with waiting.enter_context(listener.accept()[0]).makefile() as stream:
                        scenario = json.load(stream)
                    scenarios[scenario["name"]] = scenario
                yield scenarios
                keelson.stop()  # The suite waits for its servers' connections to close.
            process.wait(PATIENCE_S)
        finally:
            process.kill()
            process.wait()


def id_of(name):
    return name.removeprefix("auth/").replace("_", "-")[-32:].strip("-")


def entry_for(name, url, context):
    keys = ("client_id", "client_secret", "issuer", "signing_algorithm")
    oauth = {key: context[key] for key in keys if key in context}
    if "private_key_pem" in context:
        oauth["private_key"] = context["private_key_pem"]
    if name in EXTENSIONS:
        # A user knows where the client is registered, but the suite does not say.
        metadata = url.replace("/mcp", "/.well-known/oauth-protected-resource/mcp")
        (issuer,) = httpx2.get(metadata, trust_env=False).json()["authorization_servers"]
        oauth |= {"grant": "client_credentials", "issuer": issuer}
    if name == "auth/basic-cimd":
        oauth["client_metadata_url"] = "https://conformance-test.local/client-metadata.json"
    return {"url": url, "oauth": oauth}


def configure(keelson, scenarios):
    servers = {id_of(scenario["name"]): entry_for(**scenario) for scenario in scenarios}
    keelson.configure(servers, vault={"backend": "file"})


def log_in(operator, browser, id):
    """The requests of `keelson-mcp login`, without the time that it takes to start."""
    started = operator.request("login_begin", id=id, port=8976)
    operator.request("login_finish", id=id, address=browser.get(started["url"]).headers["Location"])


def authorize(name, operator, browser):
    id = id_of(name)
    if name in REFUSED:
        with pytest.raises(Refusal, match=REFUSED[name]):
            log_in(operator, browser, id)
        return
    if name in SECOND_LOGIN:
        with pytest.raises(Refusal, match="needs a login"):
            log_in(operator, browser, id)
            operator.call(f"mcp__{id}__test-tool", {})
    if name not in EXTENSIONS:
        log_in(operator, browser, id)
    assert not operator.call(f"mcp__{id}__test-tool", {}).get("isError")


def accept_form(question):
    """As a user does who leaves a form as the agent filled it in."""
    fields = question["params"]["requestedSchema"]["properties"]
    content = {name: field.get("default", SAMPLES[field["type"]]) for name, field in fields.items()}
    return {"action": "accept", "content": content}


def sample_call(tool):
    schema = tool["inputSchema"]
    required = {name: schema["properties"][name].get("type") for name in schema.get("required", [])}
    return {"name": tool["name"], "arguments": {name: SAMPLES.get(kind) for name, kind in required.items()}}


def use_everything(agent, context):
    agent.answer = accept_form
    tools = agent.tools()
    for call in context.get("toolCalls") or map(sample_call, tools):
        result = agent.reply(agent.send("tools/call", call)).get("result", {})  # One server only lists.
        if result.get("resultType") == "input_required":
            answers = {key: accept_form(question) for key, question in result["inputRequests"].items()}
            state = {key: result[key] for key in result.keys() & {"requestState"}}
            agent.request("tools/call", call | state | {"inputResponses": answers})
    if "resources" in agent.opening["capabilities"]:
        for resource in agent.request("resources/list")["resources"]:
            agent.request("resources/read", {"uri": resource["uri"]})
    if "prompts" in agent.opening["capabilities"]:
        for prompt in agent.request("prompts/list")["prompts"]:
            agent.request("prompts/get", {"name": prompt["name"]})


def shortcomings(results, names):
    """Stricter than the suite's own verdict: a warning counts."""
    problems = []
    for name in names:
        (report,) = results.glob(f"{name}-[0-9][0-9][0-9][0-9]-*/checks.json")
        checks = json.loads(report.read_bytes())
        if not any(check["status"] == "SUCCESS" for check in checks):
            problems.append(f"{name}: no check passed")
        problems += [
            f"{name}: {check['status']} {check['id']}: {check.get('errorMessage') or check['description']}"
            for check in checks
            # This warning is for reconnecting a little late, as a busy machine does.
            if check["status"] in ("FAILURE", "WARNING")
            and (check["id"], check["status"]) != ("client-sse-retry-timing", "WARNING")
        ]
    return "\n".join(problems)


@pytest.mark.slow
@pytest.mark.parametrize(("revision", "count"), [(HANDSHAKE, 18), (STATELESS, 32)])
def test_every_required_client_scenario_passes(keelson, tmp_path, revision, count):
    listed = yaml.safe_load((REQUIREMENTS / f"{revision}.yaml").read_bytes())
    assert len(listed["client"]) == count
    names = listed["client"] + EXTENSIONS
    started = count + sum(unscored["leg"] == "client" for unscored in listed["not_scored"])
    logins = [name for name in names if name.startswith("auth/")]
    others = [name for name in names if name not in logins]

    keelson.data("start")
    with running_suite(keelson, revision, started, tmp_path) as scenarios:
        configure(keelson, [scenarios[name] for name in others])
        for name in others:
            agent = keelson.connect("--only", id_of(name), stateless=revision == STATELESS)
            use_everything(agent, scenarios[name]["context"])

        # Apart, or the host would also list those servers in the operator's protocol version.
        configure(keelson, [scenarios[name] for name in logins])
        with mock.patch.dict(os.environ, keelson.env, clear=True), contextlib.chdir(keelson.project):
            operator = HostClient(str(keelson.home), start=False)
        with operator, httpx2.Client(trust_env=False) as browser:
            for name in logins:
                authorize(name, operator, browser)

    assert not (problems := shortcomings(tmp_path, names)), problems
