"""Built-in tools get special treatment through their traits, never through their names."""

import re
from pathlib import Path

import pytest

import keelson_mcp
from keelson_mcp import Host, Refusal, Rib, RibContext
from keelson_mcp.contract.json import decode, encode
from keelson_mcp.features.ribs import record

PACKAGE = Path(keelson_mcp.__file__).parent
FEATURES_AND_ABOVE = {"features", "transports", "viewer", "cli"}


def rib_with(**options):
    rib = Rib("mine")

    @rib.tool(**options)
    async def work(ctx: RibContext) -> None:
        """Do nothing."""

    return rib


def stored(rib):
    manifest = decode(encode(rib.manifest()))
    words = dict.fromkeys(("source", "python", "package", "version", "commit"), "x")
    return words | {"folder": "release-0", "manifest": manifest}


def test_nothing_below_the_features_spells_a_tools_name():
    files = [p for p in PACKAGE.rglob("*.py") if p.relative_to(PACKAGE).parts[0] not in FEATURES_AND_ABOVE]
    assert PACKAGE / "tools" / "registry.py" in files
    assert [path for path in files if re.search(r"mcp__[a-z]+__", path.read_text("utf-8"))] == []


@pytest.mark.anyio
async def test_an_embedded_rib_cannot_have_a_trait(tmp_path):
    with pytest.raises(Refusal, match="only built-in tools"):
        await Host(tmp_path, ribs=[rib_with(traits=["masks_itself"])]).__aenter__()


def test_an_installed_rib_cannot_have_a_trait():
    with pytest.raises(Refusal, match="only built-in tools"):
        record.parse(stored(rib_with(traits=["masks_itself"])))


def test_a_manifest_that_was_stored_without_traits_is_read():
    data = stored(rib_with())
    del data["manifest"]["tools"]["work"]["traits"]
    assert record.parse(data).manifest.tools["work"].traits == frozenset()
