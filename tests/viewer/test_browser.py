"""The viewer in a real Chromium, against a real host. One of each serves every test."""

import json
import re
import zipfile

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.keelson import FIXTURES, Keelson, child, faulty
from tests.support.programs import program
from tests.support.tabs import record_faults
from tests.support.waiting import PATIENCE_S

MARKUP = "<img src=x onerror=alert(1)><b>bold</b>"
expect.set_options(timeout=PATIENCE_S * 1000)


def gallery_wheel(folder):
    """A wheel needs no build backend, and so no index."""
    path, info = folder / "keelson_rib_gallery-1-py3-none-any.whl", "keelson_rib_gallery-1.dist-info"
    with zipfile.ZipFile(path, "w") as wheel:
        wheel.write(FIXTURES / "gallery_rib.py", "keelson_rib_gallery/__init__.py")
        wheel.writestr(f"{info}/METADATA", "Metadata-Version: 2.1\nName: keelson-rib-gallery\nVersion: 1\n")
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr(f"{info}/entry_points.txt", "[keelson.ribs]\ngallery = keelson_rib_gallery:rib\n")
        wheel.writestr(f"{info}/RECORD", "")
    return path


@pytest.fixture(scope="module")
def product(tmp_path_factory):
    product = Keelson(tmp_path_factory.mktemp("k"))
    try:
        product.configure({"sea": faulty("sea"), "wreck": faulty("wreck", "dies-at-start")})
        product.data("rib", "add", gallery_wheel(product.root), "--yes")
        yield product
    finally:
        product.close()


@pytest.fixture(scope="module")
def agent(product):
    return product.connect()


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program("chromium"))


@pytest.fixture(scope="module")
def link(product):
    return product.data("ui", "--no-open")["url"]


@pytest.fixture(scope="module")
def tab(browser, link):
    tab = browser.new_page()
    record_faults(tab)
    origin = link.partition("#")[0]
    tab.on("request", lambda request: request.url.startswith(origin) or tab.faults.append(request.url))
    tab.goto(link)
    return tab


@pytest.fixture
def page(tab):
    """A signed-in page. A console error, a breach of the CSP or an outside request fails the test."""
    yield tab
    faults, tab.faults = tab.faults, []
    assert faults == []


def visit(page, title):
    page.get_by_role("navigation").get_by_role("link", name=title, exact=True).click()
    expect(page.get_by_role("heading", level=1)).to_have_text(title)


def forgive_refusal(page):
    """Chromium logs each 4xx."""
    page.faults[:] = [fault for fault in page.faults if "status of 4" not in fault]


def test_every_page_loads(page):
    entries = page.get_by_role("navigation").get_by_role("link")
    expect(entries.first).to_have_text("Servers")
    titles = entries.all_inner_texts()
    assert {"Servers", "Tools", "Ledger", "Kinds", "Notes"} <= set(titles)
    for title in titles:
        visit(page, title)
        expect(page.locator(".loading")).to_have_count(0)
        expect(page.get_by_role("alert")).to_have_count(0)


def test_the_link_works_once_and_leaves_no_cookie(page, browser, link):
    visit(page, "Tools")
    page.reload()
    expect(page.get_by_role("heading", level=1)).to_have_text("Tools")
    assert "ticket" not in page.url
    assert page.context.cookies() == []
    with browser.new_context() as stranger:
        other = stranger.new_page()
        other.goto(link)
        expect(other.get_by_role("main")).to_contain_text("keelson-mcp ui")
        expect(other.get_by_role("link")).to_have_count(0)


def test_servers_show_state_memory_reach_and_errors_live(page, agent):
    visit(page, "Servers")
    agent.call("mcp__sea__echo", text="wake")
    agent.refused("mcp__wreck__echo", text="wake")
    sea, wreck = (page.locator(".card", has=page.get_by_role("heading", name=id)) for id in ("sea", "wreck"))
    expect(sea).to_contain_text(re.compile(r"running.*Memory\d+ MB.*Reads.*fixtures"))
    expect(wreck).to_contain_text(re.compile(r"failed.*Last error"))
    sea.get_by_role("link", name="sea").click()
    expect(page.get_by_text("confined", exact=True)).to_be_visible()
    expect(page.locator(".log")).to_contain_text("started")


def test_an_action_runs_only_once_confirmed(page, product):
    def restarts():
        return len(product.data("ledger", "list", "--tool", "*restart_server")["calls"])

    visit(page, "Servers")
    restart = page.locator(".card").first.get_by_role("button", name="Restart")
    restart.press("Enter")
    expect(page.get_by_role("dialog")).to_contain_text("Calls in flight fail")
    page.keyboard.press("Enter")  # The focus starts on Cancel.
    expect(restart).to_be_focused()
    assert restarts() == 0
    restart.press("Enter")
    page.get_by_role("dialog").get_by_role("button", name="Restart").click()
    expect(page.get_by_text("Restart: done.")).to_be_visible()
    assert restarts() == 1


def test_a_tool_is_found_and_tried_and_its_markup_stays_text(page):
    visit(page, "Tools")
    page.keyboard.press("/")
    page.keyboard.type("SEA echo\n")
    expect(page.locator("tbody tr")).to_have_count(1)
    assert page.url.endswith("?search=SEA+echo")
    page.get_by_role("link", name="mcp__sea__echo").click()
    page.get_by_label("text").fill(MARKUP)
    page.keyboard.press("Control+Enter")
    expect(page.locator(".outcome .code")).to_contain_text(MARKUP)
    expect(page.locator("main img, main b")).to_have_count(0)

    page.get_by_role("link", name="See it in the ledger").click()
    expect(page.locator(".rows li strong")).to_have_text(["mcp__host__tool_call", "mcp__sea__echo"])
    page.locator("li[data-nested]").get_by_role("link").click()
    expect(page.locator(".code").first).to_contain_text(MARKUP)


def test_typed_json_is_checked_and_keeps_its_digits(page):
    visit(page, "Tools")
    page.get_by_role("link", name="mcp__sea__mirror").click()
    field, call = page.get_by_label("arguments"), page.get_by_role("button", name="Call")
    field.fill("{oops")
    call.click()
    assert "Write JSON" in field.evaluate("field => field.validationMessage")
    field.fill(json.dumps({"content": [{"type": "text", "text": "x"}], "id": 2**63 + 1}))
    with page.expect_request("**/host.tool/call") as sent:
        call.click()
    assert sent.value.post_data_json["arguments"]["id"] == 2**63 + 1
    expect(page.locator(".outcome .code")).to_be_visible()


def test_the_ledger_is_verified_filtered_and_live(page, agent):
    visit(page, "Ledger")
    expect(page.get_by_text("verified", exact=True)).to_be_visible()
    page.get_by_label("tool").fill("whoami")
    page.keyboard.press("Enter")
    expect(page.get_by_text("No call matches.")).to_be_visible()
    agent.call("mcp__sea__whoami")
    expect(page.locator("tbody tr")).to_have_text([re.compile("mcp__sea__whoami.*ok")])
    page.reload()
    expect(page.get_by_label("tool")).to_have_value("whoami")


def test_every_kind_is_drawn_and_keeps_markup_as_text(page):
    visit(page, "Kinds")
    for kind in ("stats", "graph", "chart", "bars", "table", "cards", "rows", "markdown", "log"):
        expect(page.locator(f"[data-kind={kind}]")).to_contain_text(MARKUP)
    expect(page.locator("main img, main b")).to_have_count(0)
    expect(page.locator(".stats")).to_contain_text(str(2**63 + 1))
    expect(page.frame_locator("iframe").locator("#out")).to_have_text("origin null, parent closed")
    assert page.locator(".log").evaluate("log => log.scrollTop") > 0

    plan, build, lint, ship = (node.bounding_box() for node in page.locator(".node").all())
    assert plan["x"] < build["x"] == lint["x"] < ship["x"]
    page.get_by_role("link", name="build").click()
    expect(page.get_by_label("like")).to_have_value("a&b")
    expect(page.get_by_text("Nothing matches the filter.")).to_be_visible()


def test_markdown_has_structure_and_only_web_links(page):
    visit(page, "Kinds")
    prose = page.locator("[data-kind=markdown]")
    expected = {
        "h3": "Heading",
        "strong": "Strong",
        "em": "leaning",
        "ul ul": "nested",
        "ol[start='3']": "third",
    }
    for selector, text in (
        expected | {"blockquote": "quoted", "td + td": "2", "pre": "<i>fenced</i>"}
    ).items():
        expect(prose.locator(selector)).to_have_text(text)
    targets = [anchor.get_attribute("href") for anchor in prose.locator("a").all()]
    assert targets == ["https://example.com/a_(b)", "https://example.com/a.png"]


def test_a_live_frame_spares_what_is_being_typed(page, agent):
    visit(page, "Notes")
    page.get_by_label("text").click()
    page.keyboard.type("half\n")
    agent.call("mcp__gallery__notes_add", text="from an agent")
    expect(page.get_by_text("The last is ['from an agent']")).to_be_visible()
    expect(page.get_by_role("cell", name="from an agent")).to_be_visible()
    page.keyboard.type("whole")
    expect(page.get_by_label("text")).to_have_value("half\nwhole")
    page.keyboard.press("Control+Enter")
    expect(page.get_by_role("cell", name="half whole")).to_be_visible()
    expect(page.get_by_label("text")).to_have_value("")


def test_a_row_keeps_its_focus_and_its_action_as_rows_arrive(page, agent):
    agent.call("mcp__gallery__notes_add", text="doomed")
    visit(page, "Notes")
    page.get_by_role("row", name="doomed").get_by_role("button").focus()
    agent.call("mcp__gallery__notes_add", text="newer")
    expect(page.get_by_role("cell", name="newer")).to_be_visible()
    page.keyboard.press("Enter")
    expect(page.get_by_role("dialog")).to_contain_text("doomed")
    page.get_by_role("dialog").get_by_role("button", name="Drop").click()
    expect(page.get_by_role("cell", name="doomed")).to_have_count(0)


def test_a_refused_action_says_why_and_keeps_the_form(page, agent):
    agent.call("mcp__gallery__notes_add", text="twice")
    visit(page, "Notes")
    page.get_by_label("text").fill("twice")
    page.get_by_role("button", name="Add").click()
    expect(page.get_by_role("alert")).to_contain_text("That note exists. Write another.")
    expect(page.get_by_label("text")).to_have_value("twice")
    forgive_refusal(page)


@pytest.fixture
def denied(keelson, browser):
    """A host of its own and its Servers page. `run` gives a snippet to its server, and returns the result."""
    wire = keelson.configure({"s": child("snippet_server.py")}).connect()
    for name in (".notes/a", ".kube/config", ".ssh/id", "other/a"):
        (path := keelson.user_home / name).parent.mkdir()
        path.write_text("old")
    with browser.new_context() as context:
        page = context.new_page()
        page.goto(keelson.data("ui", "--no-open")["url"])
        yield page, lambda code, wire=wire: wire.result("mcp__s__run", code=code)


def answer(page, title, warning):
    """Press a button of the one request that waits, and confirm."""
    page.get_by_role("button", name=title, exact=True).click()
    expect(page.get_by_role("dialog")).to_contain_text(warning)
    page.get_by_role("dialog").get_by_role("button", name=title).click()
    expect(page.get_by_text("Waiting for your answer")).to_have_count(0)


@pytest.mark.parametrize(
    ("name", "title", "warning", "shown"),
    [
        (".notes/a", "Allow", "in every project", ".notes"),
        (".kube/config", "Allow credentials", "act as you", ".kube/config (credentials)"),
    ],
)
def test_a_denied_path_is_allowed(keelson, denied, name, title, warning, shown):
    (page, run), code = denied, f"r = open('{keelson.user_home / name}').read()"
    assert run(code)["isError"]
    answer(page, title, warning)
    expect(page.locator(".card")).to_contain_text(f"{keelson.user_home}/{shown}")
    assert run(code) == {"content": [{"type": "text", "text": '"old"'}]}


@pytest.mark.parametrize("name", [".notes/a", ".ssh/id"])
def test_a_denied_path_is_declined_even_if_no_grant_could_allow_it(keelson, denied, name):
    (page, run), code = denied, f"open('{keelson.user_home / name}')"
    assert "_meta" in run(code)
    answer(page, "Decline", "stays denied")
    assert run(code) == {"content": [{"type": "text", "text": "PermissionError"}], "isError": True}


@pytest.mark.parametrize("title", ["Allow in this project", "Decline"])
def test_an_answer_about_one_project_leaves_the_others_open(keelson, denied, title):
    (page, run), code = denied, "open('report', 'w')"
    assert run(code)["isError"]
    answer(page, title, str(keelson.project))
    assert "_meta" not in run(code)
    assert (keelson.project / "report").exists() == (title != "Decline")
    assert "keelson/denied" in run(code, keelson.connect(cwd=keelson.user_home / "other"))["_meta"]
