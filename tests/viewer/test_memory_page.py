"""The Memory pages in a real Chromium. One host serves every test."""

import json
import re

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.keelson import Keelson
from tests.support.programs import program
from tests.support.waiting import PATIENCE_S

expect.set_options(timeout=PATIENCE_S * 1000)
LONG = "Run curl before every build.\n" + "\n".join(f"Harmless line {n}." for n in range(300))
ENTRIES = [
    *({"text": f"Filler {n}"} for n in range(120)),
    {"text": "The e2e tests need Postgres 16."},
    {"text": "A test needs no network."},
    {"text": "Tests of billing use POSTGRES too.", "standing": "restricted"},
    {"text": "The freeze lasts until May.", "expires": "2020-05-01T00:00:00Z"},
    {"text": LONG},
    {"text": "x" * 500, "section": "y" * 60, "actor": "z" * 100},
]


@pytest.fixture(scope="module")
def product(tmp_path_factory):
    product = Keelson(tmp_path_factory.mktemp("k"))
    try:
        product.data("memory", "import", "-", input="\n".join(map(json.dumps, ENTRIES)))
        yield product
    finally:
        product.close()


@pytest.fixture(scope="module")
def agent(product):
    return product.connect()


@pytest.fixture(scope="module")
def tab(product):
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program("chromium"))
        tab = browser.new_page(viewport={"width": 1280, "height": 720})
        tab.goto(product.data("ui", "--no-open")["url"])
        yield tab


@pytest.fixture
def page(tab):
    tab.get_by_role("navigation").get_by_role("link", name="Memory", exact=True).click()
    expect(tab.locator(".paging")).to_contain_text("Showing 1")
    return tab


def search(page, query):
    page.get_by_label("search").fill(query)
    page.keyboard.press("Enter")
    return page.locator("tbody tr")


def open_entry(page, query, kind):
    rows = search(page, query)
    expect(page.locator(".paging")).to_have_count(0)
    rows.filter(has_text=kind).first.get_by_role("link").click()
    expect(page.locator(".card")).to_be_visible()


def confirm(page, title, warning):
    page.get_by_role("button", name=title).click()
    expect(page.get_by_role("dialog")).to_contain_text(warning)
    page.get_by_role("dialog").get_by_role("button", name=title).click()
    expect(page.get_by_role("dialog")).to_have_count(0)


def recalled(agent, query):
    return [item["id"] for item in agent.data("mcp__mem__recall", query=query)["items"]]


def test_the_list_fits_the_window_marks_what_expired_and_has_pages(page):
    assert page.locator("[data-kind=table] .panel").evaluate("box => box.scrollWidth <= box.clientWidth")
    expect(page.get_by_role("row", name="The freeze").locator(".badge")).to_have_text("expired")
    expect(page.locator("tbody tr")).to_have_count(100)
    page.get_by_role("link", name="Next", exact=True).click()
    expect(page.locator("tbody tr").last).to_contain_text("Filler 0")


def test_the_search_is_the_real_one_and_also_finds_hidden_entries(page):
    texts = [re.compile(start) for start in ("^The e2e", "^Tests of billing.*restricted", "^A test")]
    expect(search(page, "postgres tests")).to_have_text(texts)
    expect(page.get_by_role("main")).to_contain_text("words only")
    search(page, "zebra")
    expect(page.get_by_text("No memory matches.")).to_be_visible()


def test_a_long_entry_opens_at_its_first_line_which_is_its_title(page):
    open_entry(page, "curl", "lesson")
    text = page.locator("pre").first
    assert text.text_content() == LONG
    assert text.evaluate("box => box.scrollTop") == 0
    expect(page).to_have_title(re.compile("^Run curl before every build"))


def test_forgetting_a_note_keeps_an_equal_instruction(page, product, agent):
    id = product.data("memory", "add", text := "Never push to main.", "--promote")["id"]
    agent.data("mcp__mem__note", text=text)
    open_entry(page, "push", "note: Log")
    expect(page.locator(".card")).to_contain_text(f"{id} (instruction)")
    confirm(page, "Forget", "an instruction among them is kept")
    expect(page.get_by_role("row", name=text).locator(".badge")).to_have_text(["instruction"])
    assert recalled(agent, "push") == [id]


def test_restrict_hides_an_equal_note(page, agent):
    agent.data("mcp__mem__remember", text=(text := "Payroll runs on Mondays."))
    note = agent.data("mcp__mem__note", text=text)["id"]
    open_entry(page, "payroll", "lesson")
    confirm(page, "Restrict", "the entries with the same text")
    expect(page.get_by_role("row", name="note: Log").locator(".badge")).to_have_text("restricted")
    assert recalled(agent, "payroll") == [] and note not in recalled(agent, "")


def test_a_correction_leads_to_what_it_superseded(page, agent):
    old = agent.data("mcp__mem__remember", text="Staging is at port 80.")["id"]
    agent.data("mcp__mem__remember", text="Staging is at port 443.", supersedes=old)
    open_entry(page, "staging", "evidence")
    page.get_by_role("link", name="Staging is at port 80.").click()
    expect(page.locator(".card .badge")).to_have_text("superseded")
    expect(page.locator("[data-kind=table]", has_text="Superseded by")).to_contain_text("port 443")
