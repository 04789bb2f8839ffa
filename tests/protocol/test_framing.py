import json
from decimal import Decimal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from keelson_mcp.contract.json import decode, encode
from keelson_mcp.contract.tool import MAX_MESSAGE_BYTES
from keelson_mcp.protocol.framing import MAX_DEPTH, Lines, Malformed, parse

values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=10,
)
seeded = settings(derandomize=True, deadline=None, database=None)


@seeded
@given(st.lists(values, max_size=4), st.integers(1, 40))
def test_messages_survive_any_split(payloads, size):
    messages = [{"id": n, "result": {"value": value}} for n, value in enumerate(payloads)]
    stream = b"".join(json.dumps(m, ensure_ascii=False).encode() + b"\r\n\n" for m in messages)
    lines = Lines()
    found = [line for at in range(0, len(stream), size) for line in lines.feed(stream[at : at + size])]
    assert list(map(parse, found)) == messages


@seeded
@given(
    st.binary()
    | values.map(encode)
    | st.dictionaries(st.sampled_from(["id", "method", "params", "result", "error"]), values).map(encode)
)
def test_any_line_is_a_message_or_is_named_malformed(line):
    found = parse(line)
    assert found.problem if isinstance(found, Malformed) else {"method", "result", "error"} & set(found)


@pytest.mark.parametrize(
    "text", ["123456789012345678901234567890", "0.12345678901234567890123", "1.0", '"\\ud800"']
)
def test_values_pass_unchanged(text):
    assert encode(decode(text)) == text.encode()


def test_a_number_beyond_floats_stays_a_number():
    assert json.loads(encode(decode("1e400")), parse_float=Decimal) == Decimal("1e400")


def nested(depth):
    return b"[" * depth + b"]" * depth


@pytest.mark.parametrize("depth", [MAX_DEPTH - 1, 100_000])
def test_a_message_nested_too_deep_keeps_its_id(depth):
    found = parse(b'{"jsonrpc":"2.0","result":{"id":1,"x":' + nested(depth) + b'},"id":"mine"}')
    assert (found.id, found.is_reply) == ("mine", True)
    assert str(MAX_DEPTH) in found.problem


def test_the_depth_limit_itself_is_allowed():
    assert parse(b'{"id":1,"result":{"x":' + nested(MAX_DEPTH - 2) + b',"y":[]}}')["id"] == 1


def test_an_oversize_line_costs_its_own_request_only():
    lines = Lines()
    lines.feed(b'{"method":"tools/call","params":{"id":1,"text":"')
    for _ in range((MAX_MESSAGE_BYTES >> 20) + 1):
        assert lines.feed(b"x" * (1 << 20)) == []
    refused, following = map(parse, lines.feed(b'"},"jsonrpc":"2.0","id":7}\n{"id":8,"method":"ping"}\n'))
    assert (refused.id, refused.is_reply, following["id"]) == (7, False, 8)
    assert "64 MiB" in refused.problem
