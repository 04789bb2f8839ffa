"""Pieces of a few bytes put a cut in every place where one can fall."""

import json
from unittest.mock import patch

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from keelson_mcp.contract import json as codec
from keelson_mcp.protocol import large_json
from keelson_mcp.protocol.framing import MAX_DEPTH, Malformed, parse

texts = st.text(st.sampled_from('a,:"\\[]{}u \n\x7fé€😀\ud83d\ude00'), max_size=30)
scalars = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | texts
values = st.recursive(scalars, lambda inner: st.lists(inner) | st.dictionaries(texts, inner), max_leaves=25)
pieces = st.integers(12, 60)
seeded = settings(derandomize=True, deadline=None, database=None, max_examples=300)


def outcome(decode, data):
    try:
        return repr(decode(data))
    except ValueError:
        return "refused"


def agree(data, size):
    with patch.object(large_json, "PIECE_BYTES", size):
        in_pieces = outcome(lambda data: large_json.decode(data, MAX_DEPTH), data)
    assert in_pieces == outcome(codec.decode, data)


@seeded
@given(values, pieces, st.booleans(), st.sampled_from([None, 1]))
@example("." * 6 + "😀" * 9, 12, True, None)
@example("." + "😀" * 9, 12, False, None)
def test_decoding_in_pieces_gives_the_same_value(value, size, ascii, indent):
    agree(json.dumps(value, ensure_ascii=ascii, indent=indent).encode(errors="backslashreplace"), size)


@seeded
@given(
    values,
    pieces,
    st.integers(0),
    st.integers(0, 1),
    st.sampled_from([b"", *map(str.encode, ',:"\\[]{}0 é')]),
)
def test_decoding_in_pieces_refuses_the_same_damage(value, size, place, lost, gained):
    data = json.dumps(value).encode()
    place %= len(data)
    agree(data[:place] + gained + data[place + lost :], size)


@pytest.mark.parametrize(
    "data",
    [
        *(
            b"",
            b"[,]",
            b"[,1]",
            b"[1,]",
            b"[1,,2]",
            b"[ ,1]",
            b'{"a":1,}',
            b"{1:2}",
            b'{"a"}',
            b"[1}",
            b"[1] 2",
        ),
        *(b'"a', b'"\xff"', b'"a\nb"', b'"\\u12"', b'"\\x"', b"\xef\xbb\xbf[1]", b'{"a":1,"b":2,"a":3}'),
        *(b"[NaN,-Infinity]", b"[1e400,0.1234567890123456789012,123456789012345678901234567890]"),
    ],
)
def test_odd_input_is_accepted_or_refused_as_by_the_codec(data):
    agree(data, 12)
    agree(data, 4096)


@seeded
@given(values, pieces)
def test_encoding_in_pieces_spells_text_alike_and_keeps_the_value(value, size):
    with patch.object(large_json, "PIECE_BYTES", size):
        encoded = large_json.encode(value)
    assert encoded.isascii()
    assert repr(codec.decode(encoded)) == repr(codec.decode(codec.encode(value)))
    if isinstance(value, str):
        assert encoded == codec.encode(value)


ROWS = [{"id": n, "name": f"é{n}", "tags": [["a"], {"b": n / 8}]} for n in range(20_000)]
SHAPES = {
    "text": 'é"\n' * 200_000,
    "rows": ROWS,
    "numbers": list(range(100_000)),
    "keys": {str(n): n for n in range(50_000)},
    "a few long texts": [{"text": "." * 100_000}] * 5,
}


@pytest.mark.parametrize("shape", SHAPES)
def test_the_codec_is_never_given_much_at_once(shape, monkeypatch):
    """It holds the interpreter's lock meanwhile."""
    message, sizes = {"id": 1, "result": {"structuredContent": {"value": SHAPES[shape]}}}, []

    def noting(function, size):
        return lambda given: (sizes.append(size(given, made := function(given))), made)[1]

    monkeypatch.setattr(large_json, "LONG_BYTES", 256 * 1024)
    assert large_json.is_long(message, large_json.LONG_BYTES)
    encoded = large_json.encode(message, noting(codec.encode, lambda value, data: len(data)))
    assert encoded == codec.encode(message)
    with patch.object(codec, "decode", noting(codec.decode, lambda data, value: len(data))):
        assert parse(encoded) == message
    assert max(sizes) < 8 * large_json.PIECE_BYTES
    assert len(sizes) < len(encoded) / 500


@pytest.mark.parametrize("last", [True, False])
@pytest.mark.parametrize(("depth", "fits"), [(MAX_DEPTH, True), (MAX_DEPTH + 1, False), (50_000, False)])
def test_a_long_message_has_the_depth_limit_of_a_short_one(depth, fits, last):
    nested = '"deep":' + "[" * (depth - 2) + "]" * (depth - 2)
    for size in (1, large_json.LONG_BYTES):
        members = [f'"text":"{"." * size}"', nested][:: 1 if last else -1]
        message = parse(('{"id":1,"result":{%s}}' % ",".join(members)).encode())  # noqa: UP031
        assert isinstance(message, Malformed) != fits
        assert fits or ("depth limit" in message.problem and message.id == 1)
