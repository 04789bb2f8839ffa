"""The viewer in a real Chromium, and the steps that its user repeats."""

import contextlib

from playwright.sync_api import expect, sync_playwright

from tests.support.programs import program
from tests.support.waiting import PATIENCE_S

expect.set_options(timeout=PATIENCE_S * 1000)


@contextlib.contextmanager
def chromium():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program("chromium"))


def open_tab(browser, keelson, title, **options):
    """A new tab on the page with this title, from a link that `ui` printed."""
    page = browser.new_page()
    page.goto(keelson.data("ui", "--no-open", **options)["url"])
    visit(page, title)
    return page


def visit(page, title):
    page.get_by_role("navigation").get_by_role("link", name=title, exact=True).click()
    expect(page.get_by_role("heading", level=1)).to_have_text(title)


def card(page, title):
    return page.locator(".card", has=page.get_by_role("heading", name=title, exact=True))


def press(within, title):
    """Press a button, and return the dialog that it opens."""
    within.get_by_role("button", name=title, exact=True).click()
    return within.page.get_by_role("dialog")


def confirm(within, title):
    dialog = press(within, title)
    press(dialog, title)
    expect(dialog).to_have_count(0)


def record_faults(tab):
    """Collect the tab's console errors and uncaught exceptions in `tab.faults`."""
    tab.faults = []
    tab.on("console", lambda message: message.type == "error" and tab.faults.append(message.text))
    tab.on("pageerror", lambda error: tab.faults.append(str(error)))
