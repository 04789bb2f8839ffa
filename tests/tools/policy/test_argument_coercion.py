"""A rule holds for each spelling that a lenient server would convert."""

import pytest

from keelson_mcp.contract.caller import Caller
from keelson_mcp.contract.tool import Bounds, Call, Spec
from keelson_mcp.settings.policy import ArgumentTest
from keelson_mcp.tools.policy.argument_match import ArgumentMatcher
from tests.support.keelson import child

INTEGER, BOOLEAN, STRING = ({"type": name} for name in ("integer", "boolean", "string"))
LIST = {"type": "array", "items": STRING}
EDITS = {"type": "array", "items": {"$ref": "#/$defs/edit"}}
SERVER = """
from mcp.server.mcpserver import MCPServer

server = MCPServer("lenient")

@server.tool()
def act(n: int = 0, force: bool = False, paths: list[str] = []) -> str:
    return f"{n} {force} {paths}"

server.run()
"""


def fits(selector, test, schema, value, surely=False):
    whole = {"properties": {"x": schema}, "$defs": {"edit": {"properties": {"path": STRING}}}}
    spec = Spec("t", {"inputSchema": whole}, frozenset(), Bounds())
    values = ArgumentMatcher(spec, Call("t", {"x": value}, Caller("client", "test", None, {})))
    return values.fit(selector, ArgumentTest.model_validate(test), surely=surely)


@pytest.mark.parametrize(
    ("selector", "test", "schema", "fitting", "others"),
    [
        ("x", 5, {}, [5, 5.0, "5", "5.0", " 5", "+5", "05", "5e0", "0x5", [5], "[5]"], [50, "5px", "1e999"]),
        ("x", 5, INTEGER, [5.7, "5px", "5.5", "5e3", "0_5"], [6, "6", "nan", None, "0x" + "f" * 9999]),
        ("x", 1, INTEGER, [True], [False]),
        ("x", 0, INTEGER, [False, None, ""], [1]),
        ("x", True, {}, [True, "true", "True", " YES", "on", 1, "1", 1.0], [False, "no", 0, "word"]),
        ("x", True, {"anyOf": [BOOLEAN, {"type": "null"}]}, ["false", 2, [], {}], [False, None, 0, ""]),
        ("x", "delete", STRING | {"enum": ["get", "delete"]}, [" DELETE"], ["GET"]),
        (
            "x[*]",
            "k",
            LIST,
            ["k", ' ["a", "\\u006b"]', '["k", NaN, 1e9999999999999999999]', "a, k"],
            ['["a"'],
        ),
        ("x", "k", STRING, ["k", ["k"]], ['["k"]', "a,k"]),
        (
            "x[*].path",
            "k",
            EDITS,
            [{"path": "k"}, '[{"path": "k"}]', ['{"Path": "k"}']],
            [[{"path": '["k"]'}]],
        ),
        (
            "x.dry_run",
            False,
            {"type": 7, "anyOf": 1},
            [{"dryRun": "off"}, '{"dry_run": 0}'],
            [{"dry": False}],
        ),
    ],
)
def test_a_restriction_fits_if_any_reading_does(selector, test, schema, fitting, others):
    assert [value for value in [*fitting, *others] if fits(selector, test, schema, value)] == fitting


@pytest.mark.parametrize(
    ("selector", "test", "schema", "fitting", "others"),
    [
        ("x", "1??", INTEGER, [100, 100.0, "100"], ["1e9", "1.5"]),
        ("x", False, BOOLEAN, [False], ["false", "no"]),
        ("x", ["007", "yes"], STRING, ["007", "yes"], ["7", True]),
        ("x", "*.md*", LIST, ["a.md", '["a.md"]'], ['["a.md", "key"]', "a.md,key"]),
        ("x[*].path", "a", EDITS, [[{"path": "a"}]], [[{"path": "a", "PATH": "b"}], [{"Path": "a"}]]),
    ],
)
def test_a_permission_fits_only_if_every_likely_reading_does(selector, test, schema, fitting, others):
    assert [value for value in [*fitting, *others] if fits(selector, test, schema, value, True)] == fitting


def test_the_sdks_server_converts_what_it_is_given_and_rules_still_hold(keelson):
    (script := keelson.root / "source" / "lenient.py").parent.mkdir()
    script.write_text(SERVER)
    rules = [
        {"decision": "deny", "arguments": test} for test in ({"n": 5}, {"force": True}, {"paths": "key"})
    ]
    wire = keelson.configure({"a": child(script)}, policy={"rules": rules}).connect()
    assert wire.call("mcp__a__act", n=" +06", paths='["a"]') == "6 False ['a']"
    for arguments in ({"n": " +05"}, {"force": "yes"}, {"paths": '["key"]'}):
        assert "is denied by rule" in wire.refused("mcp__a__act", **arguments)
