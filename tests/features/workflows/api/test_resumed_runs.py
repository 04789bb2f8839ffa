"""What the CLI, the tools and the viewer say about resumed runs, and about failures in runs that succeed."""

import json

from playwright.sync_api import expect, sync_playwright

from tests.support.programs import program
from tests.support.waiting import PATIENCE_S
from tests.support.workflow_files import approval, bash, save

expect.set_options(timeout=PATIENCE_S * 1000)


def test_an_edited_project_file_needs_trust(keelson):
    keelson.data("trust", "--yes")
    save(keelson.project / ".keelson", "w", bash("a", "ecoh hello"))
    id = json.loads(keelson.cli("workflow", "run", "w").stdout)["data"]["id"]
    save(keelson.project / ".keelson", "w", bash("a", "echo hello"))
    save(keelson.home, "w", bash("a", "echo another"))
    keelson.data("trust", "--revoke")
    assert json.loads(keelson.cli("workflow", "resume", id).stdout)["code"] == "untrusted_project"
    keelson.data("trust", "--yes")
    done = keelson.run("workflow", "resume", id)
    assert done.stdout.endswith("\nhello\n") and "was edited" in done.stderr


def test_a_waived_failure_stays_visible(keelson):
    converge = {"gate": "gate", "max_rounds": 1, "on_exhaust": "approval"}
    nodes = bash("fetch", "exit 2"), bash("gate", "true"), approval(), bash("ship", "echo shipped")
    save(keelson.home, "w", *nodes, converge=converge)
    id = keelson.data("workflow", "run", "w")["id"]
    keelson.data("workflow", "respond", id, "--approve")
    done = keelson.run("workflow", "respond", id, "--approve")
    warning = "The run succeeded, although fetch failed (waived), gate was skipped (waived)."
    assert "succeeded with failures" in done.stdout and "shipped" in done.stdout and warning in done.stderr
    assert "succeeded with failures" in keelson.run("workflow", "runs").stdout

    agent = keelson.connect()
    run = agent.data("mcp__workflow__status", id=id)
    assert (run["status"], run["warnings"]) == ("succeeded", [warning])
    error = "bash exited with code 2."
    assert run["nodes"][0] == {"id": "fetch", "status": "failed", "error": error, "waived": True}
    assert agent.data("mcp__workflow__status")["runs"][0]["despite"] == ["fetch", "gate"]

    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=program("chromium")).new_page()
        page.goto(keelson.data("ui", "--no-open")["url"])
        page.get_by_role("navigation").get_by_role("link", name="Runs", exact=True).click()
        main = page.get_by_role("main")
        main.get_by_role("row").filter(has_text="succeeded with failures").get_by_role("link").first.click()
        expect(main).to_contain_text("failed, waived")
        expect(main).to_contain_text(warning)


def test_a_rejection_stays_visible_after_a_cleanup(keelson):
    cleanup = bash("cleanup", "printf clean") | {"trigger_rule": "all_done"}
    save(keelson.home, "text", approval(), cleanup, expose=True)
    save(keelson.home, "typed", approval(), cleanup, expose=True, returns={"state": "$cleanup.output"})
    agent = keelson.connect()
    agent.answer = lambda request: {"action": "accept", "content": {"decision": "reject"}}
    warning = "The run succeeded, although ask was rejected."
    assert [part["text"] for part in agent.result("mcp__flow__text")["content"]] == ["clean", warning]
    assert agent.result("mcp__flow__typed")["structuredContent"] == {"state": "clean", "run_warning": warning}


def test_a_run_is_warned_of_a_failure_in_a_run_that_it_called(keelson):
    cleanup = bash("cleanup", "printf clean") | {"trigger_rule": "all_done"}
    save(keelson.home, "inner", bash("a", "false"), cleanup, expose=True)
    save(keelson.home, "outer", {"id": "call", "tool": "mcp__flow__inner"})
    run = keelson.data("workflow", "run", "outer")
    assert run["result"] == "clean" and run["warnings"][0].endswith("although a failed.")
