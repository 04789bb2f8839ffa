import pytest
import yaml
from playwright.sync_api import expect, sync_playwright

from keelson_mcp.contract.caller import Project
from keelson_mcp.contract.provider import Finished
from keelson_mcp.features.canvas.store import PER_PROJECT, PageStore
from keelson_mcp.features.canvas.tools import MAX_PAGE_BYTES
from tests.support.programs import program
from tests.support.waiting import PATIENCE_S
from tests.support.workflow_runs import RunHarness

PUBLISH, GUIDE = "mcp__host__canvas_publish", "mcp__host__canvas_design_guide"
NODE = {
    "id": "report",
    "prompt": "Publish it.",
    "allowed_tools": ["canvas_publish", "canvas_design_guide"],
    "require_tool_call": ["canvas_publish"],
}


class Publisher:
    """A model that makes its `calls`, and keeps their results."""

    id = "publisher"

    async def stream(self, turn):
        self.results = [await turn.toolbox.call(*call) for call in self.calls]
        yield Finished("Published.", "session")


@pytest.fixture
async def bench(tmp_path):
    bench = RunHarness(tmp_path, [Publisher()])
    (bench.home / "config.toml").write_text('vault.backend = "file"')
    await bench.restart()
    yield bench
    await bench.stop()


async def turn(bench, *calls, cwd=None):
    [model] = bench.providers
    model.calls = calls
    run = await bench.settled(bench.start(bench.save(NODE), bench.call(cwd)))
    assert run.status == "succeeded"
    return model.results


def page(html="<p>é</p>", title="Weekly report", **more):
    return PUBLISH, {"title": title, "html": html, **more}


def stored(bench):
    store = PageStore(bench.host.core.db)
    return [(entry.slug, store.read(entry.id)[1]) for entry in reversed(store.newest())]


async def test_only_a_name_replaces_a_page_and_only_in_its_project(bench, tmp_path):
    first, second, third = await turn(bench, page(), page("two"), page("three", name="weekly-report"))
    assert first["structuredContent"] == {
        "key": "canvas:artifact:weekly-report",
        "slug": "weekly-report",
        "title": "Weekly report",
        "updated": False,
        "bytes": 9,
    }
    assert [result["structuredContent"]["updated"] for result in (second, third)] == [False, True]
    (other := tmp_path / "other").mkdir()
    await turn(bench, page("four", name="weekly-report"), cwd=other)
    await bench.restart()
    assert stored(bench) == [
        ("weekly-report-2", "two"),
        ("weekly-report", "three"),
        ("weekly-report", "four"),
    ]


async def test_a_page_is_bounded_and_holds_no_secret(bench):
    await bench.host.core.vault.set("deploy", "a-long-secret-value", {})
    full = "é" * (MAX_PAGE_BYTES // 2)
    bad = page(full + "."), page(title="t" * 81), page(name="../up")
    results = await turn(bench, *bad, page(full), page("key: a-long-secret-value"))
    codes = [result["_meta"]["keelson/refusal"]["code"] for result in results[:3]]
    assert codes == ["page_too_large", "bad_arguments", "bad_arguments"]
    assert [html for _, html in stored(bench)] == [full, "key: [REDACTED]"]


async def test_a_busy_project_loses_only_its_own_oldest_pages(bench, tmp_path):
    store = PageStore(bench.host.core.db)
    store.put(None, "quiet", "Quiet", b"")
    for n in range(PER_PROJECT + 1):
        store.put(Project("busy", tmp_path), f"p{n}", "Busy", b"")
    assert [slug for slug, _ in stored(bench)] == ["quiet", *(f"p{n + 1}" for n in range(PER_PROJECT))]


async def test_the_guide_answers_for_any_section(bench):
    one, other, _ = await turn(bench, (GUIDE, {"section": "charts"}), (GUIDE, {"section": "x"}), page())
    assert one["content"][0]["text"] in other["content"][0]["text"].partition("no section 'x'")[2]


def test_a_page_runs_only_in_the_viewers_frame_and_clients_have_no_canvas_tool(keelson):
    html = "<p id=a></p><script>try { parent.document } catch { a.textContent = `origin ${origin}` }</script>"
    node = {"id": "n", "tool": PUBLISH, "with": {"title": "<b>Report</b>", "html": html}}
    (keelson.home / "workflows").mkdir(parents=True)
    text = yaml.safe_dump({"name": "report", "description": "Publishes.", "nodes": [node]})
    (keelson.home / "workflows" / "report.yaml").write_text(text)
    keelson.run("workflow", "run", "report")
    assert "canvas" not in str(keelson.connect().request("tools/list"))

    with sync_playwright() as playwright:
        tab = playwright.chromium.launch(executable_path=program("chromium")).new_page()
        tab.goto(keelson.data("ui", "--no-open")["url"])
        tab.get_by_role("navigation").get_by_role("link", name="Canvas").click()
        main, patience = tab.get_by_role("main"), PATIENCE_S * 1000
        main.get_by_role("link", name="<b>Report</b>").click()
        expect(tab.frame_locator("iframe").locator("#a")).to_have_text("origin null", timeout=patience)
        main.get_by_role("button", name="Delete").click()
        tab.get_by_role("dialog").get_by_role("button", name="Delete").click()
        expect(main).to_contain_text("No workflow has published", timeout=patience)


async def test_validate_knows_the_tools_that_only_a_run_has(bench):
    nodes = [NODE, {"id": "direct", "tool": PUBLISH, "with": page()[1]}]
    text = yaml.safe_dump({"name": "report", "description": "Publishes.", "nodes": nodes})
    result = await bench.host.call("mcp__workflow__validate", {"yaml": text}, cwd=bench.project)
    assert (result["structuredContent"]["valid"], result["structuredContent"]["warnings"]) == (True, [])
