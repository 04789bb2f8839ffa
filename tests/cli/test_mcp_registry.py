"""`search` and `add --registry`, against an MCP registry and an npm registry on loopback."""

import json
import os
import pty
import subprocess

import pytest
from starlette.requests import Request
from starlette.responses import JSONResponse

from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.features.servers.mcp_registry.entry import build, choose
from keelson_mcp.features.servers.mcp_registry.inputs import Inputs
from keelson_mcp.features.servers.mcp_registry.server_json import ServerJson
from keelson_mcp.settings.variables import fill, variables
from tests.support.programs import program
from tests.support.registry import Registry
from tests.support.remote import serving

KEY = "plain words"


def package(kind="npm", **keys):
    return {
        "registryType": kind,
        "identifier": "tiny",
        "version": "1.0.0",
        "transport": {"type": "stdio"},
    } | keys


def record(name, status="active", **keys):
    server = {"name": f"com.example/{name}", "description": "A \x1b[2Jserver.", "version": "1.0.0"} | keys
    return {"server": server, "_meta": {"io.modelcontextprotocol.registry/official": {"status": status}}}


NEEDS = [
    {"name": "PHRASE", "isRequired": True, "isSecret": True},
    {"name": "UNITS", "isRequired": True, "choices": ["m", "ft"]},
    {"name": "LEVEL", "default": "${env:HOME}"},
]
RECORDS = [
    record("tiny", packages=[package(environmentVariables=NEEDS)]),
    record("tiny-gone", "deleted"),
    record("tiny-faulty", packages="none"),
    record("tiny-old", "deprecated", packages=None),
]


async def mcp_registry(scope, receive, send):
    """It serves one record a page."""
    if scope["type"] != "http":
        return
    path, query = scope["raw_path"].decode(), Request(scope).query_params
    by_path = {f"/v0.1/servers/{r['server']['name'].replace('/', '%2F')}/versions/latest": r for r in RECORDS}
    body = by_path.get(path)
    if path == "/v0.1/servers" and query["version"] == "latest":
        found, at = (
            [r for r in RECORDS if query["search"] in r["server"]["name"]],
            int(query.get("cursor", 0)),
        )
        body = {
            "servers": found[at : at + 1],
            "metadata": {"nextCursor": str(at + 1) if found[at + 1 :] else None},
        }
    await JSONResponse(body, 200 if body else 404)(scope, receive, send)


@pytest.fixture
def registry(keelson):
    with serving(mcp_registry) as address:
        keelson.configure(registry={"url": f"http://{address}"}, vault={"backend": "file"})
        yield


def entry_of(given=None, via=None, is_official=False, **server):
    inputs = Inputs("a", given or {}, lambda *_: "", ["a.key"])
    source = choose(ServerJson.model_validate(record("a", **server)["server"]), via)
    return build(source, inputs, is_official=is_official), inputs


def test_search_follows_pages_and_leaves_out_what_is_deleted_or_faulty(keelson, registry):
    done = keelson.run("search", "tiny")
    assert [line.split()[0] for line in done.stdout.splitlines()[1:]] == [
        "com.example/tiny",
        "com.example/tiny-old",
    ]
    assert "(deprecated)" in done.stdout and "\x1b" not in done.stdout and "1 faulty record" in done.stderr
    assert keelson.data("search", "tiny", "-n", 1)["more"]
    assert keelson.run("add", "--registry", "com.example/tiny-gone").returncode == 4


def test_add_asks_for_what_is_required_and_shows_the_command_first(keelson, registry):
    program("npx")
    add, before = ["add", "--registry", "com.example/tiny"], keelson.config.read_text()
    assert "PHRASE\n  UNITS (m | ft)" in keelson.run(*add, "--yes").stderr
    unasked = keelson.cli(*add, "--env", f"PHRASE={KEY}", "--set", "UNITS=m")
    assert json.loads(unasked.stdout)["code"] == "not_confirmed"
    assert "npx -y tiny@1.0.0" in unasked.stderr and KEY not in unasked.stderr
    assert keelson.config.read_text() == before

    near, far = pty.openpty()
    with serving(npm := Registry()) as address, open(near, "r+b", buffering=0) as terminal:
        npm.publish_npm("1.0.0")
        keelson.user_file(".npmrc", f"registry=http://{address}/\n")
        streams = {"stdin": far, "stderr": far, "cwd": keelson.project, "env": keelson.env}
        with subprocess.Popen([keelson.program, *add], **streams) as cli:
            os.close(far)
            shown = b""
            for prompt, answer in ((b"(hidden): ", KEY), (b"ft): ", "ft"), (b"[y/N] ", "y")):
                while not shown.endswith(prompt):
                    shown += terminal.read(4096)
                assert not npm.asked
                terminal.write(f"{answer}\n".encode())
    assert cli.returncode == 0 and KEY.encode() not in shown and KEY not in keelson.config.read_text()
    assert keelson.data("secret", "list")["names"] == ["tiny.PHRASE"]
    code = "(({PHRASE, UNITS, LEVEL}) => [PHRASE.length, UNITS, LEVEL])(process.env)"
    assert keelson.connect().data("mcp__tiny__run", code=code) == [len(KEY), "ft", "${env:HOME}"]


def test_text_that_is_split_over_variables_stays_text():
    split = {
        "value": "{a}{b}secret:github{c}",
        "variables": {"a": {"default": "$"}, "b": {"value": "{"}, "c": {"default": "}"}},
    }
    entry, _ = entry_of(
        packages=[package(runtimeHint="sh", packageArguments=[{"type": "positional"} | split])]
    )
    assert entry["command"] == "npx" and not any(variables(entry["args"][-1]))
    assert fill(entry["args"][-1], str) == "${secret:github}"


def test_a_container_gets_its_flags_and_only_secrets_pass_through_dockers_environment():
    mount = {
        "type": "named",
        "name": "-v",
        "value": "{dir}:/data",
        "variables": {"dir": {"isRequired": True}},
    }
    image = package(
        "oci",
        runtimeArguments=[{"type": "named", "name": "--init"}, mount],
        packageArguments=[{"type": "named", "name": "--port", "format": "number"}],
        environmentVariables=[{"name": "DOCKER_HOST", "value": "x"}, NEEDS[0]],
    )
    entry, inputs = entry_of({"dir": "/srv", "PHRASE": KEY}, packages=[image])
    assert " ".join(entry["args"]) == "run -i --rm --init -v /srv:/data -e DOCKER_HOST=x -e PHRASE tiny:1.0.0"
    assert (entry["env"], inputs.secrets) == ({"PHRASE": "${secret:a.PHRASE}"}, {"a.PHRASE": KEY})


def test_a_remote_gets_its_variables_and_replaces_no_secret():
    header = {"name": "Authorization", "value": "Bearer {key}", "isSecret": True}
    remote = {
        "type": "sse",
        "url": "https://{team}.example.com/sse",
        "variables": {"team": {}},
        "headers": [header],
    }
    entry, _ = entry_of({"team": "x", "key": KEY}, "remote", packages=[package()], remotes=[remote])
    headers = {"Authorization": "Bearer ${secret:a.key-2}"}
    assert entry == {"url": "https://x.example.com/sse", "transport": "sse", "headers": headers}
    assert list(entry_of(remotes=[remote])[1].missing) == ["team"]


@pytest.mark.parametrize(
    ("keys", "reason"),
    [
        ({"identifier": "--call=id"}, "no valid name"),
        ({"registryType": "mcpb"}, "does not install"),
        ({"transport": {"type": "sse"}}, "only stdio"),
        ({"registryBaseUrl": "http://example.com"}, "without https"),
        ({"registryBaseUrl": "https://example.com/${secret:a}"}, "no valid address"),
        ({"fileSha256": "0" * 64}, "cannot check"),
    ],
)
def test_a_package_that_cannot_run_as_published_is_refused(keys, reason):
    with pytest.raises(Refusal, match=reason):
        entry_of(packages=[package(**keys)])


@pytest.mark.parametrize(
    ("kind", "options"),
    [("npm", "-y --registry https://example.com"), ("pypi", "--default-index https://example.com/simple")],
)
def test_only_the_official_registrys_packages_come_from_the_default_index(kind, options):
    packages = [package(kind, registryBaseUrl="https://example.com/")]
    assert " ".join(entry_of(packages=packages)[0]["args"]) == f"{options} tiny@1.0.0"
    assert "example.com" not in str(entry_of(packages=packages, is_official=True)[0])
