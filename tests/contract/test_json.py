import json

import pytest

from keelson_mcp import Refusal, Rib
from keelson_mcp.contract.json import size_of, text_of
from keelson_mcp.host import Host


def test_a_size_is_that_of_compact_json_in_utf8():
    value = {"ключ": ["é", "😀", 1.5, None, True, [], {}], "": {"n": 10**30}}
    assert size_of(value) == len(json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode())


@pytest.mark.parametrize("unit", ["ж", "😀", '"\n', "\x1b"])
async def test_an_output_bound_does_not_count_escapes(keelson, unit):
    rib, count = Rib("echo"), 900_000 // len(unit.encode())

    @rib.tool()
    async def repeat(ctx, times: int) -> str:
        """Repeat the unit."""
        return unit * times

    async with Host(keelson.home, ribs=[rib]) as host:
        assert text_of(await host.call("mcp__echo__repeat", {"times": count})) == unit * count
        with pytest.raises(Refusal, match=r"output of 18000\d\d bytes"):
            await host.call("mcp__echo__repeat", {"times": 2 * count})
