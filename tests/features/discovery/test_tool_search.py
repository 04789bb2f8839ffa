from keelson_mcp.features.discovery import tool_search
from tests.support.embedding import model_folder

TOOLS = {
    "mcp__sky__getForecast": {"description": "The weather for the coming days."},
    "mcp__git__log": {"description": "Show commits.", "inputSchema": {"properties": {"maxCount": True}}},
    "mcp__git__show": {"description": "Show one commit from the log, as the log would log it."},
    "mcp__mail__send": {"inputSchema": {"properties": {"to": {"description": "The recipient"}}}},
    "mcp__zh__a": {"description": "查询火车时刻表"},
    "mcp__zh__b": {"description": "翻译文档\ud800"},
    "mcp__odd__one": {"description": 7, "inputSchema": {"properties": []}},
}
QUERIES = {
    "forecast": "mcp__sky__getForecast",
    '"max count" AND (': "mcp__git__log",
    "recipient": "mcp__mail__send",
    "log": "mcp__git__log",
    "火车": "mcp__zh__a",
    "翻译": "mcp__zh__b",
}


async def test_tools_are_found_by_any_part_and_by_meaning(search):
    for search.model, mode in ((False, "lexical"), (model_folder(), "fused")):
        found = {query: await search.tools.search(query, TOOLS, 1) for query in QUERIES}
        assert {query: hits.ids[0] for query, hits in found.items()} == QUERIES
        assert {(hits.mode, bool(hits.note)) for hits in found.values()} == {(mode, mode == "lexical")}
    assert (await search.tools.search("will it rain", TOOLS, 1)).ids == ["mcp__sky__getForecast"]
    changed = {"mcp__git__log": {"description": "Rain radar"}}
    assert (await search.tools.search("will it rain", changed, 5)).ids == ["mcp__git__log"]
    assert (await search.tools.search("will it rain", {}, 5)).ids == []


async def test_a_search_says_when_it_is_partial_and_vectors_outlive_a_restart(search, monkeypatch):
    search.model = model_folder()
    with monkeypatch.context() as patch:
        patch.setattr(tool_search, "WAIT_SECONDS", 0)
        async with search.tools._embedding:
            found = await search.tools.search("forecast", TOOLS, 1)
    assert found.ids == ["mcp__sky__getForecast"] and "7 of the tools" in found.note
    whole = await search.tools.search("rain", TOOLS, 3)

    await search.stop()
    search.start()
    embed, asked = search.embedder.embed, []
    monkeypatch.setattr(
        search.embedder, "embed", lambda model, texts: asked.extend(texts) or embed(model, texts)
    )
    assert await search.tools.search("rain", TOOLS, 3) == whole
    assert asked == ["rain"]
