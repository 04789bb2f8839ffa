"""The Chat and Usage pages in a real Chromium. One host has every kind of provider, on scripted models."""

import json
import os
import queue
import re
import signal
from types import SimpleNamespace

import pytest
from playwright.sync_api import expect, sync_playwright

from keelson_mcp.features.chat.views import PAGE_TURNS
from tests.support.claude_and_copilot import answering, entry
from tests.support.codex_and_pi import bench_for
from tests.support.keelson import Keelson
from tests.support.model import ScriptedModel, Use
from tests.support.programs import program
from tests.support.waiting import PATIENCE_S, eventually, is_running

pytestmark = pytest.mark.slow
expect.set_options(timeout=PATIENCE_S * 1000)
REVIEW, STATUS = "The loop is off by one.", "mcp__host__status"


def review_then_save(turn):
    tools = [name for name in turn.tools if name.endswith("host__status")]
    return Use(tools[0], {}, REVIEW) if tools and not turn.results else "Saved."


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    """The provider `local` follows `model.script`, and `down` refuses every request."""
    keelson = Keelson(tmp_path_factory.mktemp("k"))
    with (
        ScriptedModel(review_then_save) as model,
        bench_for("pi", keelson) as pi,
        answering(400) as down,
        sync_playwright() as playwright,
    ):
        pi.model.script = review_then_save
        model.handle_error = lambda *_: None  # A stopped turn hangs up.
        gateway = {"base_url": f"{model.url}/v1", "model": "small", "protocol": "chat"}
        providers = {
            "local": gateway,
            "down": gateway | {"base_url": f"{down.url}/v1"},
            "responses": pi.entry | {"kind": "gateway"},
            "pi": pi.entry,
            "codex": pi.entry | {"kind": "codex"},
            "claude": entry("claude", model),
            "copilot": entry("copilot", model),
        }
        rules = [{"decision": "ask", "tool": STATUS, "caller": "model:held"}]
        keelson.configure(providers=providers | {"held": gateway}, policy={"rules": rules})
        browser = playwright.chromium.launch(executable_path=program("chromium"))
        try:
            yield SimpleNamespace(keelson=keelson, browser=browser, model=model, models=(model, pi.model))
        finally:
            keelson.close()


@pytest.fixture
def page(world):
    world.model.script, faults = review_then_save, []
    with world.browser.new_context() as context:
        page = context.new_page()
        page.on("pageerror", lambda error: faults.append(str(error)))
        page.goto(world.keelson.data("ui", "--no-open")["url"])
        yield page
    assert faults == []


def visit(page, title):
    page.get_by_role("navigation").get_by_role("link", name=title, exact=True).click()
    expect(page.get_by_role("heading", level=1)).to_have_text(title)


def send(page, text, **fields):
    for label, value in {**fields, "text": text}.items():
        page.get_by_role("textbox", name=re.compile(f"^{label}")).fill(value)
    page.keyboard.press("Control+Enter")


def begin(page, text, **fields):
    """Returns the new conversation's id."""
    visit(page, "Chat")
    send(page, text, **fields)
    expect(page.get_by_role("heading", level=1)).to_contain_text(text)
    return page.url.partition("id=")[2]


def expect_rows(page, *patterns):
    """Notes, which some providers add, are not compared."""
    rows = page.locator(".rows > li").filter(has_not_text=re.compile("^Note"))
    expect(rows).to_have_text([re.compile(pattern) for pattern in patterns])


def stop_button(page):
    return page.locator(".view").get_by_role("button", name="Stop")


def stop(page):
    stop_button(page).click()
    page.get_by_role("dialog").get_by_role("button", name="Stop").click()
    expect(stop_button(page)).to_have_count(0)


@pytest.mark.parametrize("provider", ["local", "responses", "claude", "codex", "copilot", "pi"])
def test_text_before_a_call_is_kept_on_the_page_in_the_cli_and_for_the_next_turn(world, page, provider):
    id = begin(page, "Review it.", provider=provider)
    expect_rows(page, "Review it", f"{REVIEW}$", f"^{STATUS}$", r"Saved\.$")
    expect(stop_button(page)).to_have_count(0)
    assert world.keelson.run("chat", "--show", id).stdout == f"> Review it.\n{REVIEW}\n✓ {STATUS}\nSaved.\n\n"

    send(page, question := f"And now, {provider}?")
    requests = lambda: [json.dumps(turn.body) for model in world.models for turn in model.turns]  # noqa: E731
    assert REVIEW in eventually(lambda: [body for body in requests() if question in body])[0]
    expect(page.locator(".rows > li").filter(has_text="Saved.")).to_have_count(2)


def test_a_call_shows_while_it_runs_and_the_turn_outlasts_stop_and_a_crash(world, page):
    id = begin(page, "Review it.", provider="held")
    running = [f"{REVIEW}$", f"{STATUS}running", "heldrunning"]
    expect_rows(page, "Review it", *running)
    stop(page)
    stopped = ["Review it", f"{REVIEW}$", f"{STATUS}unfinished", "cancelled"]
    expect_rows(page, *stopped)

    words = queue.Queue()
    world.model.script = lambda turn: iter(words.get, None)
    words.put("Half a tho")
    send(page, "Go on.")
    expect_rows(page, *stopped, "Go on", "running.*Half a tho")
    assert f"{REVIEW}\\\\n\\\\n[Called {STATUS}: unfinished]" in json.dumps(world.model.turns[-1].body)
    os.kill(pid := world.keelson.pid(), signal.SIGKILL)
    eventually(lambda: not is_running(pid))
    words.put(None)

    with world.browser.new_context() as context:
        page = context.new_page()
        page.goto(world.keelson.data("ui", "--no-open")["url"])
        visit(page, "Chat")
        page.locator(f"a[href$='{id}']").click()
        expect_rows(page, *stopped, "Go on", "interrupted.*Half a tho")


def test_the_page_follows_the_answer_stop_stays_in_place_and_usage_counts_the_stopped_turn(world, page):
    words = queue.Queue()
    world.model.script = lambda turn: iter(words.get, None)

    def say(last):
        words.put("More.\n\n" * 40 + f"{last}\n\n")
        expect(paragraph := page.get_by_text(last)).to_be_attached()
        return paragraph

    before = world.keelson.data("usage")["tokens"]
    begin(page, "Tell a long story.")
    place = stop_button(page).bounding_box()
    expect(say("First end.")).to_be_in_viewport()
    page.get_by_role("textbox", name="text").focus()
    expect(say("Second end.")).to_be_in_viewport()
    assert stop_button(page).bounding_box() == place
    page.evaluate("scrollTo(0, 100)")
    say("Third end.")
    assert (page.evaluate("scrollY"), stop_button(page).bounding_box()) == (100, place)
    stop(page)
    words.put(None)

    visit(page, "Usage")
    turns = page.locator(".stats > div").filter(has_text="Turns")
    expect(turns.locator("strong")).to_have_text(str(before["turns"] + 1))
    expect(turns).to_contain_text(f"{before['unreported'] + 1} with no count of tokens")
    world.model.script = lambda turn: "Hello."
    world.keelson.data("chat", "Hi.")
    page.get_by_role("button", name="Show").click()
    expect(turns.locator("strong")).to_have_text(str(before["turns"] + 2))


def test_a_model_outlasts_a_failed_first_turn_and_can_be_changed(page):
    visit(page, "Chat")
    send(page, " ")
    expect(page.get_by_role("alert")).to_have_text("The message is empty. Write what the model should do.")
    begin(page, "One.", provider="down", model="large")
    failed = ["down · largefailed", "HTTP 400"]
    expect_rows(page, "One", *failed)
    send(page, "Two.")
    expect_rows(page, "One", *failed, "Two", *failed)
    expect(page.get_by_role("textbox", name="text")).to_have_value("")
    send(page, "Three.", model="other")
    expect(page.locator(".rows")).to_contain_text("down · other")


def test_earlier_turns_are_a_page_away_and_a_long_title_leaves_the_columns_in_sight(world, page):
    begin(page, "W" * 80, provider="stub")
    for number in range(PAGE_TURNS):
        expect(page.locator(".rows > li")).to_have_count(2 * number + 2)
        expect(stop_button(page)).to_have_count(0)
        expect(page.get_by_role("textbox", name="text")).to_have_value("")
        send(page, f"Turn {number}.")
    page.get_by_role("link", name="Previous").first.click()
    expect_rows(page, "WWW", "WWW")
    visit(page, "Chat")
    assert page.locator(".panel:has(table)").evaluate("panel => panel.scrollWidth <= panel.clientWidth")
