"""The Runs page in a real Chromium."""

from playwright.sync_api import expect, sync_playwright

from tests.support.programs import program
from tests.support.waiting import PATIENCE_S
from tests.support.workflow_files import approval, bash, held, save

expect.set_options(timeout=PATIENCE_S * 1000)


def test_a_run_is_started_watched_answered_cancelled_and_resumed(keelson):
    plan = bash("plan", 'echo "<b>to $KEELSON_INPUTS_port</b>" | tee "$ARTIFACTS_DIR/plan.txt"')
    ask = approval(message="Follow $ARTIFACTS_DIR/plan.txt?")
    save(keelson.home, "sail", plan, ask, held(), inputs={"port": {"type": "string"}})
    with sync_playwright() as playwright:
        page, faults = playwright.chromium.launch(executable_path=program("chromium")).new_page(), []
        page.on("console", lambda message: message.type == "error" and faults.append(message.text))
        page.on("pageerror", lambda error: faults.append(str(error)))
        main = page.get_by_role("main")

        def confirm(title):
            main.get_by_role("button", name=title).click()
            page.get_by_role("dialog").get_by_role("button", name=title).click()

        page.goto(keelson.data("ui", "--no-open")["url"])
        page.get_by_role("navigation").get_by_role("link", name="Runs", exact=True).click()
        main.get_by_role("link", name="sail").click()
        main.get_by_label("port").fill("Brest")
        main.get_by_role("button", name="Start").click()
        expect(main.locator(".code").first).to_have_text("<b>to Brest</b>")
        confirm("Reject")
        confirm("Resume")
        confirm("Approve")
        expect(main).to_contain_text("waiting here")
        confirm("Cancel run")
        expect(main).to_contain_text("cancelled by operator:viewer")
        expect(main).to_contain_text("held, attempt 1: cancelled")
        (keelson.project / "go").touch()
        confirm("Resume")
        expect(main.locator(".card").first).to_contain_text("succeeded")
        main.get_by_role("link", name="plan").click()
        expect(main).to_contain_text("Output of plan")
        confirm("Run again")
        expect(main.locator(".card").first).to_contain_text("paused")
        expect(main).to_contain_text('"port": "Brest"')
        assert faults == []
