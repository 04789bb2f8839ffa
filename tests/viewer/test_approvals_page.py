"""The Approvals page and the confirmation, in a real Chromium."""

import pytest
from playwright.sync_api import expect

from tests.support.keelson import faulty
from tests.support.tabs import card, chromium, confirm, open_tab, press, visit
from tests.support.waiting import eventually
from tests.support.workflow_files import approval, bash, save

MIRROR = "mcp__sea__mirror"
DIFF = "- old\n+ new\n\tindented\n```\n# rm -rf **/out/** <b>_a_</b>"


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def agent(keelson):
    rules = [{"decision": "ask", "tool": MIRROR}]
    return keelson.configure({"sea": faulty("sea")}, policy={"rules": rules}).connect()


def test_calls_runs_and_sandbox_requests_wait_on_one_page_as_exact_text(keelson, agent, browser):
    (keelson.project / "diff").write_text(f"{DIFF}\u202e")
    save(keelson.home, "patch", bash("plan", "cat diff"), approval(message="Apply?\n$plan.output"))
    notes = keelson.user_file(".notes/a")
    page = open_tab(browser, keelson, "Approvals")
    expect(page.get_by_text("No call waits")).to_be_visible()

    run = keelson.data("workflow", "run", "patch")["id"]
    agent.refused("mcp__sea__read", path=str(notes))
    held = agent.start(MIRROR, text="hi")
    expect(page.get_by_role("heading", level=3)).to_have_text(["Calls", "Sandbox requests", "Runs"])
    question, exact = card(page, "patch: ask"), f"Apply?\n{DIFF}\\u202e"
    assert question.locator("pre").text_content() == exact
    question.get_by_role("link").click()
    expect(page.locator(".graph")).to_be_visible()
    assert question.locator("pre").text_content() == exact

    visit(page, "Approvals")
    confirm(question, "Approve")
    confirm(card(page, MIRROR), "Approve")
    confirm(card(page, "sea"), "Allow")
    expect(page.get_by_text("No call waits")).to_be_visible()
    assert not agent.reply(held)["result"].get("isError")
    assert agent.call("mcp__sea__read", path=str(notes)) == "old"
    eventually(lambda: keelson.data("workflow", "status", run)["status"] == "succeeded")


def test_a_confirmation_names_its_call_while_cards_shift_and_long_arguments_are_readable(
    keelson, agent, browser
):
    page = open_tab(browser, keelson, "Approvals")
    first = agent.start(MIRROR, path="harmless")
    expect(page.locator(".card")).to_have_count(1)
    script = "\n".join(f'echo "línea {number}"' for number in range(200))
    second = agent.start(MIRROR, path="deploy.sh", edits=[{"new": script}], count="5")
    expect(page.locator(".card")).to_have_count(2)
    long = page.locator(".card", has_text="deploy.sh")
    lines = long.locator("pre").text_content().split("\n")
    assert lines[:5] == ['path: "deploy.sh"', "edits:", "  -", "    new:", '      │ echo "línea 0"']
    assert lines[-2:] == ['      │ echo "línea 199"', 'count: "5"']
    assert long.bounding_box()["width"] > 900

    dialog = press(long, "Approve")
    agent.notify("notifications/cancelled", {"requestId": first})
    expect(page.locator(".card")).to_have_count(1)
    expect(dialog.get_by_role("heading", name=MIRROR)).to_be_in_viewport()
    expect(dialog.get_by_role("button", name="Approve")).to_be_in_viewport()
    expect(dialog.get_by_role("button", name="Cancel")).to_be_focused()
    assert dialog.locator("pre").text_content().split("\n") == lines
    press(dialog, "Approve")
    assert "deploy.sh" in agent.reply(second)["result"]["content"][0]["text"]
