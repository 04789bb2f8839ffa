"""The Tools and Ledger pages, and what all pages share, in a real Chromium against a real host."""

import json
import re
import sqlite3
from contextlib import closing
from datetime import UTC, datetime, timedelta

import pytest
from playwright.sync_api import expect, sync_playwright

from keelson_mcp.contract.json import encode
from keelson_mcp.database.connection import open_database
from keelson_mcp.ledger.chain import summarize
from keelson_mcp.ledger.ledger import Ledger
from keelson_mcp.settings.home import Home
from tests.support.keelson import Keelson, faulty
from tests.support.programs import program
from tests.support.tabs import record_faults
from tests.support.waiting import PATIENCE_S

START = datetime(2025, 6, 1, 3, 0, tzinfo=UTC)
"""Noon in Tokyo, where the browser is."""
FAILURES = {10: "error", 20: "denied", 30: "timeout"}
ASK = {"decision": "ask", "tool": "mcp__sea__echo", "reason": "Echoes are loud."}
expect.set_options(timeout=PATIENCE_S * 1000)


def record_calls(product, count):
    """`old_0` and so on, ten a minute from `START`. Call `n` has the rows 2n + 1 and 2n + 2."""
    home, clock = Home(product.home), [START]
    with pytest.MonkeyPatch.context() as patch, closing(open_database(home)) as db:
        patch.setattr("keelson_mcp.ledger.ledger.time_ns", lambda: int(clock[0].timestamp()) * 10**9)
        with closing(Ledger(db, home)) as ledger:
            for n in range(count):
                clock[0] = START + timedelta(seconds=6 * n)
                payload = encode({"city": "Évry 東京" if n == 7 else "Oslo", "n": [n]})
                id = ledger.intent(
                    f"old_{n}", actor="client:a", project=None, trace=f"t{n}", parent=None, payload=payload
                )
                ledger.outcome(id, FAILURES.get(n, "ok"), summarize(b'"done"'))


@pytest.fixture(scope="module")
def product(tmp_path_factory):
    product = Keelson(tmp_path_factory.mktemp("k"))
    try:
        product.configure({"sea": faulty("sea", "form")}, policy={"rules": [ASK]})
        record_calls(product, 5000)
        yield product
    finally:
        product.close()


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program("chromium"))


def sign_in(browser, product):
    context = browser.new_context(viewport={"width": 1280, "height": 600}, timezone_id="Asia/Tokyo")
    tab = context.new_page()
    tab.goto(product.data("ui", "--no-open")["url"])
    expect(tab.get_by_role("navigation")).to_contain_text("Ledger")
    return tab


@pytest.fixture(scope="module")
def tab(browser, product):
    tab = sign_in(browser, product)
    record_faults(tab)
    return tab


@pytest.fixture
def page(tab):
    yield tab
    faults, tab.faults = tab.faults, []
    assert faults == []


def go(page, address):
    """Load a page anew, so that nothing of the last one is still shown."""
    page.goto(f"{page.url.partition('#')[0]}#/host.{address}")
    page.reload()


def names(page):
    return page.locator("tbody td:first-child")


def old(numbers):
    return [f"old_{n}" for n in numbers]


def call(page):
    """Press Call, and return the arguments that were sent."""
    with page.expect_response("**/host.tool/call") as answer:
        page.get_by_role("button", name="Call").click()
    expect(page.locator(".outcome")).to_contain_text("Result")
    return answer.value.request.post_data_json["arguments"]


def test_a_result_shows_its_image_text_and_structured_content(page):
    go(page, "tools-one?name=mcp__sea__rich")
    assert call(page) == {}
    expect(page.locator(".outcome img")).to_have_js_property("naturalWidth", 1)
    assert page.locator(".outcome .code").all_inner_texts() == ["body", '{\n  "n": null\n}']
    expect(page.get_by_role("heading", level=1)).to_have_text("Tools / mcp__sea__rich")
    expect(page).to_have_title("mcp__sea__rich · keelson-mcp")


def test_a_form_has_nested_fields_and_sends_empty_strings(page):
    go(page, "tools-one?name=mcp__sea__form")
    expect(page.get_by_label("mode").locator("option")).to_have_text(["fast", "safe"])
    expect(page.locator(".outline")).to_contain_text('// What to find. "old"?: string')
    page.get_by_label("Empty string").nth(0).check()
    assert call(page) == {"body": ""}
    page.get_by_label("Empty string").nth(1).check()
    page.get_by_label("mode").select_option(label="fast")
    page.get_by_role("group", name="place").get_by_label("city").fill("Oslo")
    assert call(page) == {"body": "", "suffix": "", "mode": "fast", "place": {"city": "Oslo"}}


def test_neither_enter_nor_a_second_click_makes_a_call(page):
    go(page, "tools-one?name=mcp__sea__form")
    page.get_by_label("body").click()
    page.keyboard.type("one\ntwo")
    page.evaluate("window.submits = 0; addEventListener('submit', () => submits++)")
    expect(page.get_by_label("body")).to_have_value("one\ntwo")
    expect(page.locator(".outcome")).to_be_empty()
    page.get_by_role("button", name="Call").dblclick()
    expect(page.locator(".outcome .code")).to_have_text(json.dumps({"body": "one\ntwo"}))
    assert page.evaluate("submits") == 1


def test_a_held_call_says_why_and_its_result_waits_on_the_page(page):
    go(page, "tools-one?name=mcp__sea__echo")
    page.get_by_label("text").fill("ahoy")
    page.get_by_role("button", name="Call").click()
    expect(page.get_by_role("main")).to_contain_text("waits for your approval: Echoes are loud.")
    page.get_by_role("link", name="Answer it").click()
    page.get_by_role("button", name="Approve").click()
    page.get_by_role("dialog").get_by_role("button", name="Approve").click()
    page.get_by_role("navigation").get_by_role("link", name="Tools").click()
    page.get_by_role("link", name="mcp__sea__echo").click()
    expect(page.locator(".outcome .code")).to_have_text("ahoy")
    expect(page.get_by_role("main")).not_to_contain_text("waits for your approval")


def test_old_calls_are_reached_by_time_and_by_page(page):
    go(page, "ledger?limit=15")
    page.get_by_label("since").fill("2025-06-01T13:00")
    page.get_by_label("until").fill("2025-06-01T13:04")
    expect(names(page)).to_have_text(old(range(639, 624, -1)))
    expect(page.locator(".paging")).to_contain_text("Showing 15 of a longer list")
    for link, first, end in [("Next", 624, 609), ("Next", 609, 599), ("Previous", 624, 609)]:
        page.get_by_role("link", name=link).click()
        expect(names(page)).to_have_text(old(range(first, end, -1)))
        expect(page.get_by_role("link", name="Next")).to_have_count(int(first - end == 15))
    expect(page.get_by_label("since")).to_have_value("2025-06-01T13:00")
    expect(page.get_by_label("before")).to_have_count(0)
    page.get_by_label("until").fill("2025-06-01T13:05")
    expect(names(page).first).to_have_text("old_649")


def test_calls_are_found_by_failure_and_by_arguments_and_shown_as_text(page):
    go(page, "ledger?tool=old")
    page.get_by_label("status").select_option(label="any failure")
    expect(names(page)).to_have_text(old([30, 20, 10]))
    page.get_by_label("search").fill("évry 東京")
    page.keyboard.press("Enter")
    expect(page.locator(".empty")).to_contain_text("No call matches.")
    page.get_by_label("status").select_option("")
    expect(names(page)).to_have_text(["old_7"])
    page.get_by_role("link", name="old_7").click()
    expect(page.get_by_role("heading", level=1)).to_have_text("Ledger / old_7")
    shown = json.dumps({"city": "Évry 東京", "n": [7]}, indent=2, ensure_ascii=False)
    assert page.locator(".code").first.inner_text() == shown
    expect(page.get_by_text("not verified")).to_have_count(0)


def test_the_command_line_has_the_same_filters(product):
    def listed(*options):
        data = product.data("ledger", "list", "--tool", "old_*", *options, TZ="JST-9")
        return [call["name"] for call in data["calls"]], data["next"]

    minute = ("--since", "2025-06-01T13:00", "--until", "2025-06-01T13:01", "-n", 6)
    first, before = listed(*minute)
    assert first == old(range(609, 603, -1))
    assert listed(*minute, "--before", before) == (old(range(603, 599, -1)), None)
    assert listed("--failed") == (old([30, 20, 10]), None)
    assert listed("--search", "ÉVRY") == (["old_7"], None)
    assert listed("--since", "2h") == ([], None)
    assert "For the next page, add `--before" in product.run("ledger", "list").stderr
    assert "'soon' is not a time" in product.run("ledger", "list", "--since", "soon").stderr
    assert '\n  "city": "Évry 東京",\n' in product.run("ledger", "show", 15).stdout


def test_the_page_claims_only_what_the_chain_proves(keelson, browser):
    record_calls(keelson, 6)
    page = sign_in(browser, keelson)
    main = page.get_by_role("main")

    def edit(sql):
        with closing(sqlite3.connect(keelson.home / "host.db")) as db, db:
            db.execute(sql)

    keelson.data("ledger", "prune", "--before", 3)
    edit("UPDATE ledger SET preview = NULL WHERE id = 3")
    go(page, "ledger")
    expect(main).to_contain_text(re.compile("verified in part.*up to 2 were pruned.*Previews erased: 1"))
    expect(main).not_to_contain_text("No row is edited or missing")

    edit("UPDATE ledger SET actor = 'client:other' WHERE id = 5")
    edit("UPDATE ledger SET preview = '{}' WHERE id = 8")
    edit("DELETE FROM ledger WHERE id = 10")
    faults = {
        2: "row 5 was edited",
        3: "the preview of row 8 was edited",
        4: "the outcome of row 9 is missing",
    }
    for n, fault in faults.items():
        go(page, f"ledger-trace?trace=t{n}&call={2 * n + 1}")
        expect(main).to_contain_text(f"This record does not verify: {fault}.")
    assert "does not verify: row 5 was edited" in keelson.run("ledger", "show", 5).stdout
    page.context.close()


def test_a_link_opens_in_a_new_tab(page):
    go(page, "ledger?tool=old_4999")
    with page.context.expect_page() as opened:
        page.get_by_role("link", name="old_4999").click(modifiers=["ControlOrMeta"])
    expect(opened.value.get_by_role("heading", level=1)).to_have_text("Ledger / old_4999")
    opened.value.close()


def test_back_keeps_the_scroll_and_a_draft(page):
    go(page, "ledger?tool=old")
    (link := page.get_by_role("link", name="old_4960")).scroll_into_view_if_needed()
    assert (scrolled := page.evaluate("scrollY")) > 0
    link.click()
    expect(page.get_by_role("heading", level=1)).to_have_text("Ledger / old_4960")
    page.go_back()
    expect(page.get_by_role("heading", level=1)).to_have_text("Ledger")  # The call's page has that link too.
    expect(link).to_be_in_viewport()
    assert page.evaluate("scrollY") == scrolled

    go(page, "tools-one?name=mcp__sea__form")
    page.get_by_label("body").fill("half a thought")
    page.get_by_role("navigation").get_by_role("link", name="Ledger").click()
    expect(page.get_by_role("heading", level=1)).to_have_text("Ledger")
    page.go_back()
    expect(page.get_by_label("body")).to_have_value("half a thought")


def test_long_text_leaves_every_column_in_sight(page, product):
    agent = product.connect()
    agent.reply(agent.send("tools/call", {"name": "w" * 400, "arguments": {}}))
    go(page, "ledger?tool=www")
    expect(names(page)).to_have_text(["w" * 400])
    expect(page.get_by_role("columnheader", name="When")).to_be_in_viewport(ratio=1)
    names(page).get_by_role("link").click()
    expect(page.get_by_role("heading", level=1)).to_contain_text("www")
    assert page.evaluate("document.documentElement.scrollWidth") <= 1280
