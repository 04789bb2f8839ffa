"""The Servers page in a real Chromium: what it says of each server is true, and its controls work."""

import contextlib
import json
import re
import sqlite3
import subprocess

import pytest
from playwright.sync_api import expect
from starlette.responses import JSONResponse, Response

from tests.support.issuer import Issuer
from tests.support.keelson import faulty
from tests.support.observe import server_status
from tests.support.remote import Scripted, serving
from tests.support.tabs import card, chromium, confirm, open_tab, press, visit
from tests.support.waiting import PATIENCE_S, eventually, is_running


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


def state(page, server):
    return card(page, server).locator("header .badge")


def call_from_page(page, tool):
    visit(page, "Tools")
    page.get_by_role("link", name=tool, exact=True).click()
    page.get_by_role("button", name="Call", exact=True).click()
    return page.locator(".outcome")


def test_the_last_known_state_outlasts_the_host_and_holds_in_another_folder(keelson, browser):
    # The variable is part of the catalog's key, so a caller without it has no catalog.
    sea = faulty("sea", "--token", "hunter22-key", env={"REGION": "${env:REGION}"})
    keelson.configure(servers := {"sea": sea, "wreck": faulty("wreck", "dies-at-start")})
    tools = len(keelson.data("restart", "sea", REGION="north")["tools"])
    assert keelson.cli("restart", "wreck", REGION="north").returncode == 1
    keelson.stop()
    keelson.configure(servers | {"new": faulty("new")})
    with contextlib.closing(sqlite3.connect(keelson.home / "host.db")) as db, db:
        earlier = "json_set(CAST(body AS TEXT), '$.failed_at', strftime('%s') - 2.5 * 3600)"
        db.execute(f"UPDATE server_health SET body = CAST({earlier} AS BLOB) WHERE server = 'wreck'")

    page = open_tab(browser, keelson, "Servers", cwd=keelson.user_home)
    expect(card(page, "sea")).to_contain_text(f"fault_server.py sea --token '[REDACTED]'Tools{tools}")
    expect(card(page, "sea")).to_contain_text(re.compile(r"Last answer(just now|1 minute ago)"))
    expect(card(page, "new")).to_contain_text("not listed yet")
    expect(state(page, "wreck")).to_have_text("failed")
    expect(card(page, "wreck")).to_contain_text("Last failure2 hours agoLast errorThe server wreck exited")
    expect(page.locator(".stats")).to_contain_text(re.compile(rf"1 failed.*Tools{tools}"))

    keelson.configure({"wreck": faulty("wreck")})
    expect(state(page, "wreck")).to_have_text("idle")


def test_no_card_stays_green_after_a_503_or_the_host_s_end(keelson, browser):
    def colour():
        return state(page, "far").evaluate("badge => getComputedStyle(badge).color")

    with serving(remote := Scripted()) as address:
        agent = keelson.configure({"far": {"url": f"http://{address}/k3y/mcp?team=hunter22"}}).connect()
        agent.call("mcp__far__echo")
        page = open_tab(browser, keelson, "Servers")
        expect(card(page, "far")).to_contain_text(f"runningURLhttp://{address}/…/mcpTools1")
        remote.on["tools/call"] = lambda seen: Response("Back soon", 503)
        agent.refused("mcp__far__echo")
        expect(state(page, "far")).to_have_text("failed")
        expect(card(page, "far")).to_contain_text("HTTP 503")
        remote.on.clear()
        agent.call("mcp__far__echo")
        expect(state(page, "far")).to_have_text("running")
        green = colour()
        keelson.data("stop")
        expect(page.get_by_role("alert").first).to_contain_text("this page is from before")
        assert colour() != green


def test_a_refusal_fails_the_card_even_with_a_json_rpc_error_which_the_agent_still_gets(keelson, browser):
    error = {"code": -32000, "message": "Back soon", "data": {"in": 5}}
    with serving(remote := Scripted()) as address:
        agent = keelson.configure({"far": {"url": f"http://{address}/mcp"}}).connect()
        page = open_tab(browser, keelson, "Servers")
        for status, shown in ((503, "failed"), (429, "failed"), (500, "running"), (400, "running")):
            remote.on.clear()
            agent.call("mcp__far__echo")
            expect(state(page, "far")).to_have_text("running")
            response = JSONResponse({"jsonrpc": "2.0", "error": error}, status)
            remote.on["tools/call"] = lambda seen, response=response: response
            assert agent.reply(agent.start("mcp__far__echo"))["error"] == error
            assert server_status(keelson, "far")["state"] == shown
            expect(state(page, "far")).to_have_text(shown)


def test_a_denial_is_marked_and_the_card_grants_revokes_disables_and_enables(keelson, browser):
    def change(title, target):
        dialog = press(sea, title)
        dialog.get_by_label("access").select_option("read")
        dialog.get_by_role("textbox", name="target").fill(target)
        return press(dialog, title)

    agent, notes = keelson.configure({"sea": faulty("sea")}).connect(), str(keelson.user_file(".notes/a"))
    agent.refused("mcp__sea__read", path=notes)
    page = open_tab(browser, keelson, "Servers")
    sea = card(page, "sea").filter(has_text="Command")
    expect(sea).to_contain_text(re.compile("running, with a denial.*1 request to answer"))

    expect(change("Grant", ".notes").get_by_role("alert")).to_contain_text("is relative")
    page.keyboard.press("Escape")
    expect(change("Grant", "~/.notes")).to_have_count(0)
    expect(sea).not_to_contain_text("denial")
    assert agent.call("mcp__sea__read", path=notes) == "old"
    sea.get_by_role("link", name="sea").click()
    expect(change("Revoke", "~/.notes")).to_have_count(0)
    agent.refused("mcp__sea__read", path=notes)

    confirm(sea, "Disable")
    assert "mcp__sea__read" not in agent.names()
    confirm(sea, "Enable")
    assert "mcp__sea__read" in agent.names()


def test_a_server_never_starts_for_a_project_that_does_not_have_it(keelson, browser):
    (other := keelson.root / "other").mkdir()
    marks = ["-c", 'touch started; exec "$0" "$@"']
    entry = faulty("x", sandbox={"write": ["${project}"]})
    entry |= {"command": "sh", "args": [*marks, entry["command"], *entry["args"]]}
    limits = {"theirs": {"projects": [str(other)]}, "barred": {"except_projects": [str(keelson.project)]}}
    keelson.configure({id: entry | limit for id, limit in limits.items()})
    keelson.data("trust", "--yes")
    page = open_tab(browser, keelson, "Servers")
    expect(card(page, "theirs")).to_contain_text("This projectdoes not have it")
    confirm(card(page, "theirs"), "Restart")
    refusal = press(press(card(page, "barred"), "Restart"), "Restart").get_by_role("alert")
    expect(refusal).to_contain_text("This project does not have the server barred")
    assert keelson.data("update", "theirs")["tools"]
    assert json.loads(keelson.cli("update", "barred").stdout)["code"] == "other_project"
    assert [(folder / "started").exists() for folder in (other, keelson.project)] == [True, False]


def test_a_tab_s_processes_outlast_a_reload_and_end_once_it_closes(keelson, browser):
    def pid():
        outcome = call_from_page(page, "mcp__sea__whoami")
        expect(outcome).to_contain_text('"pid"')
        return int(re.search(r'"pid": (\d+)', outcome.text_content())[1])

    agent = keelson.configure({"sea": faulty("sea")}).connect()
    of_agent = agent.data("mcp__sea__whoami")["pid"]
    page = open_tab(browser, keelson, "Servers")
    own = pid()
    page.reload()
    assert pid() == own
    page.close()
    eventually(lambda: not is_running(own))
    assert is_running(of_agent)


def test_a_remote_server_that_needs_a_login(keelson, browser):
    with contextlib.closing(Issuer()) as issuer:
        keelson.configure({"docs": {"url": issuer.url}}, vault={"backend": "file"})
        page = open_tab(browser, keelson, "Servers")
        refusal = press(press(card(page, "docs"), "Restart"), "Restart").get_by_role("alert")
        expect(refusal).to_contain_text("keelson-mcp login docs")
        page.keyboard.press("Escape")
        expect(state(page, "docs")).to_have_text("needs a login")

        command, pipe = [keelson.program, "login", "docs", "--no-browser"], subprocess.PIPE
        with subprocess.Popen(
            command, stdin=pipe, stdout=pipe, stderr=pipe, text=True, cwd=keelson.project, env=keelson.env
        ) as login:
            browser.new_page().goto(next(line.strip() for line in login.stderr if line.startswith("  http")))
            assert login.wait(PATIENCE_S) == 0
        expect(card(page, "docs")).to_contain_text(re.compile("idle.*Tools2"))
        expect(call_from_page(page, "mcp__docs__whoami")).to_contain_text("read by Bearer")
        assert not any(token in page.content() for token in issuer.issued)

        keelson.data("login", "docs", "--logout")
        visit(page, "Servers")
        expect(state(page, "docs")).to_have_text("needs a login")


def test_a_key_in_a_header_or_in_an_option_s_url_is_not_shown(keelson, browser):
    headers = ["Authorization: Bearer hunter22", "X-Api-Key:hunter33", "Cookie: ${env:JAR}", "Accept: json"]
    args = ["--url=http://127.0.0.1/s/hunter44/mcp", *headers]
    keelson.configure({"proxy": {"command": "true", "args": args}})
    expect(card(open_tab(browser, keelson, "Servers"), "proxy")).to_contain_text(
        "'--url=http://127.0.0.1/s/…/mcp' 'Authorization: [REDACTED]' 'X-Api-Key:[REDACTED]'"
        " 'Cookie: ${env:JAR}' 'Accept: json'"
    )


def test_a_log_that_is_cut_says_so(keelson, browser):
    keelson.configure({"loud": {"command": "sh", "args": ["-c", "seq 300 >&2"]}})
    page = open_tab(browser, keelson, "Servers")
    page.get_by_role("link", name="loud").click()
    expect(page.get_by_role("heading", name="Log", exact=True)).to_be_visible()
    assert keelson.cli("restart", "loud").returncode == 1
    expect(page.get_by_role("heading", name="Log: the last 200 lines")).to_be_visible()
    assert len(page.locator(".log").text_content().split("\n")) == 200
