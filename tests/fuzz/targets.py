"""The parsers under fuzz. Each target takes any bytes, and raises only if its parser is at fault."""

import contextlib
import json
import re
import tempfile
from pathlib import Path
from unittest.mock import patch

import httpx2

import keelson_mcp
from keelson_mcp.contract.json import decode, encode
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.features.agents.importing.plan import Planner
from keelson_mcp.features.agents.importing.read_servers import Discovery
from keelson_mcp.features.servers.remote.http import events_in, message_of
from keelson_mcp.features.workflows.format import conditions, loader
from keelson_mcp.features.workflows.format.substitution import TemplateValues, substitute, substitute_value
from keelson_mcp.protocol import large_json, versions
from keelson_mcp.protocol.framing import MAX_DEPTH, Lines, Malformed, parse
from keelson_mcp.settings.home import Home
from keelson_mcp.settings.loader import parse_config
from keelson_mcp.settings.servers import ServerEntry
from keelson_mcp.tools.definitions import normalize_definition
from keelson_mcp.tools.names import fold, namespace, owner
from keelson_mcp.tools.validation import ArgumentValidator
from keelson_mcp.transports.stdio.relay import Relay

TARGETS = {}
ROOT = Path(__file__).resolve().parents[2]
STARTERS = Path(keelson_mcp.__file__).parent / "features" / "workflows" / "starters"

_TOKEN = re.compile(rb'"(?:[^"\\\n]|\\.)*"|[\w.-]+|\s+|.', re.S)
_VALUES = [
    *rb'null true false 0 -1 1.5 1e999 -0 NaN nan inf [] {} [[]] [{}] [null] [1] "" "#" "/" "~x" "-"'.split(),
    *rb'"\ud800" "\u0000" "\n" "${" "${env:}" "${secret:a}" "${input:a}" "http://[" "http://a:x" "("'.split(),
    *rb'{"a":[]} {"$ref":"#"} "#/anyOf/0" "a=\"" 1979-05-27 $a.output *a &a !!x <<: ? | > ~'.split(),
    *(text.encode() for text in ('"²"', '"٣"', '"İ"', '" "', '"\u2028"', "\ufeff", "\x85", "\u2028")),
    *(b"9" * 400, b"9" * 5000, b'"%b"' % (b"a" * 5000), b"[" * 100 + b"]" * 100, b"[" * 2000),
    *(b"\xff", b"\0", b"\r", b"\n", b"\t", b"'", b'"', b"\\", b"$", b",", b":"),
]


def mutate(data, random):
    """Change whole tokens, so that most of the results get past the syntax and reach the meaning."""
    tokens = _TOKEN.findall(data) or [b""]
    for _ in range(random.choice((1, 1, 2, 4))):
        words = [at for at, token in enumerate(tokens) if len(token.strip()) > 1] or [0]
        at = random.choice(words) if random.random() < 0.8 else random.randrange(len(tokens))
        other = tokens[random.choice(words)]
        tokens[at] = random.choice([*random.choices(_VALUES, k=4), other, tokens[at] + other, b""])
    return b"".join(tokens)


def target(*seeds):
    def register(function):
        TARGETS[function.__name__] = function, [s if isinstance(s, bytes) else s.encode() for s in seeds]
        return function

    return register


def text(data):
    return data.decode(errors="replace")


def lines(*messages):
    return b"".join(encode({"jsonrpc": "2.0"} | message) + b"\n" for message in messages)


STATELESS = {versions.VERSION_KEY: versions.STATELESS, versions.CAPABILITIES_KEY: {}}
CONVERSATION = lines(
    {"id": 10, "method": "initialize", "params": {"protocolVersion": "2025-06-18"}},
    {"method": "notifications/initialized", "params": {}},
    {"id": "list", "method": "tools/list", "params": {"cursor": None, "_meta": STATELESS}},
    {"id": 11, "method": "subscriptions/listen", "params": {"notifications": {"toolsListChanged": True}}},
    {"id": 12, "method": "resources/subscribe", "params": {"uri": "a:b"}},
    {"method": "notifications/cancelled", "params": {"requestId": 12}},
    {"id": 10, "result": {"content": [{"type": "text", "text": "é"}], "value": 0.25}},
    {"id": "list", "result": {"tools": []}},
    {"id": 13, "error": {"code": -32601, "message": "no"}},
)


@target(CONVERSATION)
def framing(data):
    for noise in (None, lambda line: None):
        whole, cut = list(map(parse, Lines(noise).feed(data))), Lines(noise)
        pieces = [parse(line) for at in range(0, len(data), 97) for line in cut.feed(data[at : at + 97])]
        assert repr(pieces) == repr(whole)
    for message in whole:
        if not isinstance(message, Malformed):
            assert not isinstance(parse(encode(message)), Malformed), "it cannot be passed on"


@target('{"a": [1, -2.5e3, {"b": "\\"é😀\\ud83d\\ude00 and more text"}, [[], {}], null], "c": {"d": true}}')
def pieces(data):
    def judged(decode):
        try:
            return repr(decode(data))
        except (ValueError, RecursionError):
            return None

    if data.count(b"[") + data.count(b"{") <= MAX_DEPTH:
        with patch.object(large_json, "PIECE_BYTES", 12 + len(data) % 20):
            assert judged(lambda data: large_json.decode(data, MAX_DEPTH)) == judged(decode)


@target(CONVERSATION)
def shim(data):
    """The host is ours, so only what it would itself write comes from that side."""
    relay, opening = Relay(), {("handshake", "initialize"): b'{"a":1}', ("stateless", "tools/list"): b"{}"}
    for _ in range(2):
        for line in data.split(b"\n"):
            message = parse(line)
            if relay.connected and isinstance(message, dict) and "method" not in message:
                relay.from_host(encode(message))
            else:
                relay.from_client([line])
        relay.answer_from(opening)
        relay.host_found()
    relay.host_lost()
    relay.give_up("The input ended.")
    assert all(isinstance(decode(line), dict) for line in relay.to_client.split(b"\n")[:-1])


@target(b': hello\r\nid: 17\r\nretry: 100\r\n\r\nevent: message\ndata: {"id": 10,\ndata: "result": {}}\n\n')
def events(data):
    async def read(size):
        async def chunks():
            for at in range(0, len(data), size):
                yield data[at : at + size]

        response = httpx2.Response(200, headers={"content-type": "text/event-stream"}, content=chunks())
        response.request = httpx2.Request("GET", "http://127.0.0.1")
        try:
            return [repr(await message_of(event)) async for event in events_in(response)]
        except UnicodeError:  # `Web.exchange` makes a refusal of it.
            return None

    def finish(coroutine):
        try:
            coroutine.send(None)
        except StopIteration as stop:
            return stop.value
        raise AssertionError("it waited for nothing")

    assert finish(read(7)) == finish(read(1 << 20))


OUTPUT = '{"count": 12, "name": "text", "inner": {"list": [1.5, true]}}'


@target(f"$a.output.count >= '10' && $a.output.name != 'x' || $a.output.inner.list == ''\0{OUTPUT}")
def condition(data):
    when, _, output = text(data).partition("\0")
    try:
        conditions.parse(when)
    except ValueError:
        return
    assert conditions.evaluate(when, TemplateValues(outputs={"a": output})).holds in (True, False)


@target(
    '{"a": "$a.output.count", "b": ["$inputs.x-y", "\\\\$ $a.output.inner.list.md"], "c": "$a.output.name"}\0'
    '{"properties": {"a": {"type": "string", "enum": ["12"]}, "c": {"$ref": "#/$defs/n"}, "b": {"items": '
    '{"anyOf": [{"type": ["number"]}, {"const": "10"}]}, "prefixItems": []}}, '
    '"$defs": {"n": {"type": "integer"}}}'
    f"\0{OUTPUT}"
)
def substitution(data):
    template, schema, output, *_ = *text(data).split("\0"), "", ""
    values = TemplateValues({"x-y": output}, {"a": output})
    assert isinstance(substitute(template, values), str)
    template, schema = (
        parse(b'{"result":{"a":%b}}' % template.encode()),
        parse(b'{"result":%b}' % schema.encode()),
    )
    if isinstance(template, dict) and isinstance(schema, dict):
        encode(substitute_value(template["result"], values, schema["result"]))


@target(*(path.read_bytes() for path in sorted(STARTERS.glob("*.yaml"))))
def workflow(data):
    loaded = loader.load(text(data), "w.yaml", lambda workflow: {})
    assert (loaded.workflow is None) == bool(loaded.errors)


EXAMPLE = (ROOT / "config" / "config.example.toml").read_text()


@target(
    re.sub(r"(?m)^#.*\n| +# .*", "", re.sub(r"(?m)^# ?(?=\[|\w+ = )", "", EXAMPLE)),
    '[servers.aa]\ncommand = "uvx"\nargs = ["${project}"]\nenv = { AA = "${env:TZ}" }\ntimeout = 10\n'
    'sandbox = { read = ["~/a"], write = ["/a"], network = ["a.test:80"] }\nprojects = ["~/a"]\n'
    '[servers.bb]\nurl = "https://a.test/mcp"\nheaders = { Key = "${secret:a}" }\n'
    '[providers.local]\nbase_url = "http://127.0.0.1:1/v1"\nmodel = "m"\n',
)
def config(data):
    with contextlib.suppress(Refusal):
        parse_config(text(data), Path("config.toml")).model_dump_json()


ENTRIES = {
    "git": {
        "command": "npx",
        "args": ["-y", "pkg", "--token", "${KEY:-x}"],
        "env": {"KEY": "v"},
        "cwd": "sub",
    },
    "box": {"command": "docker run -i -e KEY=v image", "timeout": 60000, "disabled": False, "tools": ["aa"]},
    "cmd": {"command": "cmd", "args": ["/c", "node", "a.js"], "envFile": "none.env", "autoApprove": ["aa"]},
    "web": {"type": "http", "url": "https://me:pw@a.test/?key=v", "headers": {"Key": "Bearer ${env:KEY}"}},
    "far": {"command": "npx", "args": ["mcp-remote", "https://a.test"], "oauth": {"clientId": "id"}},
}


@target(
    *(json.dumps({"mcpServers": {name: entry}}) for name, entry in ENTRIES.items()),
    json.dumps({"servers": ENTRIES, "inputs": [{"id": "a", "password": True}]}),
    json.dumps({"projects": {"/nowhere": {"mcpServers": ENTRIES, "disabledMcpServers": ["git"]}}}),
    '[mcp_servers.aa]\ncommand = "uvx"\nargs = ["pkg"]\nenv_vars = ["KEY"]\nstartup_timeout_sec = 20\n'
    'enabled_tools = ["aa"]\n[mcp_servers.bb]\nurl = "https://a.test"\nbearer_token_env_var = "KEY"\n'
    'env_http_headers = { Key = "KEY" }\n',
)
def config_import(data):
    with tempfile.TemporaryDirectory() as name, contextlib.suppress(Refusal):
        folder, env = Path(name), {"HOME": name, "PATH": name}
        (folder / "servers").write_bytes(data)
        discovery = Discovery(env, folder)
        discovery.file(folder / "servers")
        for step in Planner(Home.at(folder / "keelson"), env, folder).plan(discovery.found):
            if step.entry:
                ServerEntry.model_validate(step.entry)


@target("read_file read-file read.file Read_File " + "a" * 50)
def names(data):
    originals = set(data.decode(errors="surrogateescape").split(" "))
    names = namespace("id", originals)
    assert len(set(map(fold, names.values()))) == len(originals)
    assert all(re.fullmatch(r"[A-Za-z0-9_-]{1,56}", name) and owner(name) == "id" for name in names.values())


SCHEMA = {
    "type": "object",
    "anyOf": [{"$ref": "#/$defs/one"}, {"properties": {"aa": {"$ref": "#/anyOf/0"}}, "required": ["aa"]}],
    "properties": {"bb": {"type": ["string"], "pattern": "^a+$"}, "cc": {"multipleOf": 0.5, "enum": [10]}},
    "patternProperties": {"^d": {"items": True, "uniqueItems": True, "maxItems": 10}},
    "additionalProperties": False,
    "$defs": {"one": {"$id": "urn:a", "properties": {"aa": {"type": "integer", "minimum": 10}}}},
}
DEFINITION = {"name": "tool", "annotations": {"title": "aa"}, "icons": [{"src": "a:b"}]}
CALLED = {"arguments": {"aa": 11, "bb": "aa", "cc": 10, "dd": [10, 11]}}


@target(*(json.dumps(DEFINITION | CALLED | {key: SCHEMA}) for key in ("inputSchema", "outputSchema")))
def schema(data):
    if isinstance(message := parse(b'{"result":%b}' % data), Malformed):
        return
    definition = message["result"]
    shown = versions.definition_for(versions.HANDSHAKE, normalize_definition(definition))["inputSchema"]
    assert shown["type"] == "object" and not shown.keys() & {"anyOf", "oneOf", "allOf", "$ref"}
    assert all(isinstance(inner, dict) for inner in shown.get("properties", {}).values())
    if isinstance(arguments := definition.get("arguments"), dict):
        with contextlib.suppress(Refusal):
            ArgumentValidator(definition.get("inputSchema")).check("tool", arguments)
