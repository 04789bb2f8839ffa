"""The Runs pages in a real Chromium. One host and one scripted model serve every test."""

import re

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.keelson import Keelson
from tests.support.model import ScriptedModel, Use
from tests.support.programs import program
from tests.support.waiting import PATIENCE_S
from tests.support.workflow_files import approval, bash, save

expect.set_options(timeout=PATIENCE_S * 1000)
START = (
    "([name, inputs]) => import('/static/api.js').then(a => a.act('host.launch', 'start', {name, inputs}))"
)
SCROLL = "box => [box.scrollLeft, box.scrollTop]"


def script(turn):
    prompt = str([message for message in turn.body["messages"] if message["role"] == "user"][-1]["content"])
    if "Draft" in prompt:
        return "A draft on tides." if turn.results else Use("mcp__workflow__list", {})
    if "Polish" in prompt:
        return "Second pass. <promise>DONE</promise>" if "warmer" in prompt else "First pass."
    return f"Did this: {prompt}"


@pytest.fixture(scope="module")
def product(tmp_path_factory):
    product = Keelson(tmp_path_factory.mktemp("k"))
    with ScriptedModel(script) as model:
        local = {"base_url": f"{model.url}/v1", "model": "tiny", "protocol": "chat"}
        rule = {"decision": "ask", "tool": "mcp__workflow__node/child/deploy"}
        try:
            yield product.configure(providers={"local": local}, policy={"rules": [rule]})
        finally:
            product.close()


@pytest.fixture(scope="module")
def tab(product):
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program("chromium"))
        tab = browser.new_page(viewport={"width": 1280, "height": 720})
        tab.faults = []
        tab.on("console", lambda message: message.type == "error" and tab.faults.append(message.text))
        tab.on("pageerror", lambda error: tab.faults.append(str(error)))
        tab.goto(product.data("ui", "--no-open")["url"])
        expect(tab.get_by_role("navigation").get_by_role("link", name="Runs", exact=True)).to_be_visible()
        yield tab


@pytest.fixture
def page(tab):
    yield tab
    faults, tab.faults = tab.faults, []
    assert faults == []


def start(page, name, **inputs):
    return page.evaluate(START, [name, inputs])["params"]["id"]


def open_run(page, name, **inputs):
    id = start(page, name, **inputs)
    page.evaluate("hash => { location.hash = hash }", f"#/host.runs-one?id={id}")
    expect(page).to_have_title(f"{name} {id[:8]} · keelson-mcp")


def open_list(page):
    page.get_by_role("navigation").get_by_role("link", name="Runs", exact=True).click()
    expect(page.get_by_role("heading", level=1)).to_have_text("Runs")


def view(page, title):
    return page.locator(f".view:has(> h3:text-matches('^{title}'))")


def node(page, id):
    return page.locator(".node", has=page.get_by_text(id, exact=True))


def status(page):
    return page.locator(".card .badge").first


def confirm(page, title, text=None):
    page.get_by_role("main").get_by_role("button", name=title).click()
    if text:
        page.get_by_role("dialog").get_by_role("textbox").fill(text)
    page.get_by_role("dialog").get_by_role("button", name=title).click()
    expect(page.get_by_role("dialog")).to_have_count(0)


def test_a_log_shows_its_attempts_colours_and_progress_as_they_come(page, product):
    source = r"""exec >&2
        [ -e tried ] || { touch tried; printf '\033[1;31m<b>broke</b>\n'; exit 1; }
        printf 'plain \033[38;5;208morange\033[0m\na 0\nb 0\n\033[2A\033[Ka 9\n\033[Kb 9\n'; seq 1200
        printf '10%%\r50%%\r'; until [ -e more ]; do sleep 0.02; done
        printf '99%%\r'; until [ -e end ]; do sleep 0.02; done; printf 'done\r\n'"""
    retry = {"retry": {"max_attempts": 1, "on_error": "all", "delay_ms": 1000}}
    save(product.home, "build", bash("make", source) | retry, inputs={"port": {"type": "string"}})
    open_run(page, "build", port="Brést")
    log = view(page, "Log of make").locator("pre")
    expect(log).to_contain_text(re.compile(r"1200\s50%$"))
    first, second = "==> make, attempt 1: failed (exit_status) <==", "==> make, attempt 2: running <=="
    assert log.text_content().startswith(f"{first}\n<b>broke</b>\n{second}\nplain orange\na 9\nb 9\n1\n")
    expect(log.get_by_text("<b>broke</b>")).to_have_css("color", "rgb(185, 40, 45)")
    expect(log.locator("span[style*=color]")).to_have_text(["<b>broke</b>", "orange"])
    expect(view(page, "Inputs")).to_contain_text('"port": "Brést"')
    expect(node(page, "make")).to_contain_text("running, attempt 2")

    took = page.locator("dt:text-is('Took') + dd")
    expect(took).not_to_have_text(took.inner_text())
    assert log.evaluate(SCROLL)[1] > 1000
    log.evaluate("log => { log.scrollTop = 300 }")
    (product.project / "more").touch()
    expect(log).to_contain_text(re.compile(r"1200\s99%$"))
    (product.project / "end").touch()
    expect(status(page)).to_have_text("succeeded")
    expect(log).to_contain_text(re.compile(r"1200\sdone\s$"))
    assert log.evaluate(SCROLL) == [0, 300]


def test_every_part_of_a_long_log_is_reached(page, product):
    save(product.home, "loud", bash("shout", "seq -f '%099g' 7000 >&2"))
    open_run(page, "loud")
    expect(status(page)).to_have_text("succeeded")
    parts = []
    for number, link in enumerate(["First", "Later", "Last"], 1):
        page.get_by_role("link", name=link).click()
        log = view(page, f"Log of shout, part {number} of 3").locator("pre")
        parts.append(log.text_content().partition("\n")[2])
        assert (log.evaluate(SCROLL)[1] > 0) == (link == "Last")
    assert "".join(parts).split() == [f"{n:099}" for n in range(1, 7001)]


def test_the_failed_node_opens_in_sight_and_choosing_another_scrolls_nothing(page, product):
    wide = [bash(f"w{n}", "true") | {"depends_on": ["s7"]} for n in range(9)]
    last = bash("last", "seq 300 >&2; exit 1") | {"depends_on": ["s7"]}
    steps = [bash(f"s{n}", "true") | {"depends_on": [f"s{n - 1}"] if n else []} for n in range(8)]
    save(product.home, "far", *steps, *wide, last, chain=False)
    open_run(page, "far")
    expect(status(page)).to_have_text("failed")
    page.reload()
    chosen, graph = page.locator(".node[aria-current]"), page.locator(".graph")
    expect(chosen).to_contain_text("last")
    expect(chosen).to_be_in_viewport(ratio=0.99)
    expect(view(page, "Log of last")).to_be_in_viewport()

    page.evaluate("scrollTo(0, 300)")
    before = graph.evaluate(SCROLL)
    node(page, "w8").click()
    expect(view(page, "Output of w8")).to_be_visible()
    expect(chosen).to_contain_text("w8")
    assert min(before) > 0 and (graph.evaluate(SCROLL), page.evaluate("scrollY")) == (before, 300)
    page.go_back()
    expect(chosen).to_contain_text("last")


def test_every_item_is_reached_and_the_failed_one_comes_first(page, product):
    each = bash("each", 'echo "saw $KEELSON_ITEM" >&2; [ "$KEELSON_ITEM" != f21 ]')
    save(product.home, "fan", each | {"for_each": [f"f{n}" for n in range(23)]})
    open_run(page, "fan")
    items = view(page, "Items of each: 22/23 succeeded, 1 failed")
    expect(items.locator("li").first).to_contain_text("each[21]")
    expect(items).to_contain_text("20 of 23")
    items.get_by_role("link", name="Next").click()
    items.get_by_role("link", name="each[22]").click()
    expect(view(page, "Log of each").locator("pre")).to_have_text(
        "==> each[22], attempt 1: succeeded <== saw f22"
    )


def test_a_parent_leads_to_what_it_waits_for(page, product):
    save(product.home, "child", approval(), bash("deploy", "true"), expose=True)
    save(product.home, "parent", {"id": "call", "tool": "mcp__flow__child"})
    open_run(page, "parent")
    waits = view(page, "Waiting for")
    expect(waits).to_contain_text("ask needs an answer")
    open_list(page)
    expect(page.get_by_role("link", name="waits for child")).to_be_visible()
    page.go_back()
    waits.get_by_role("link", name="child").click()
    confirm(page, "Approve")
    waits.get_by_role("link", name="mcp__workflow__node/child/deploy").click()
    expect(page.get_by_role("heading", level=1)).to_have_text("Approvals")
    confirm(page, "Approve")
    page.go_back()
    page.get_by_role("link", name="workflow:parent").click()
    expect(view(page, "Runs that it started")).to_contain_text(re.compile("child.*succeeded"))
    expect(waits).to_have_count(0)


def test_runs_are_paged_and_filtered_and_fit_the_window(page, product):
    name = "many" + "x" * 56
    save(product.home, name, {"id": "stop", "cancel": "Enough."})
    oldest, *_ = [start(page, name) for _ in range(27)]
    open_list(page)
    rows, runs = page.locator("tbody tr"), page.locator("[data-kind=table]")
    page.get_by_label("workflow", exact=True).fill("MANY")
    page.get_by_label("status").select_option(label="cancelled")
    expect(runs).to_contain_text("25 of 27")
    assert runs.locator(".panel").evaluate("panel => panel.scrollWidth <= panel.clientWidth")
    runs.get_by_role("link", name="Next").click()
    expect(rows).to_have_count(2)
    expect(rows.last.get_by_role("link")).to_have_attribute("href", re.compile(oldest))
    for label, matching in {"project": "/project", "started by": "viewer"}.items():
        page.get_by_label(label).fill("elsewhere")
        page.keyboard.press("Enter")
        expect(runs).to_have_text("No run matches.")
        page.get_by_label(label).fill(matching)
        page.keyboard.press("Enter")
        expect(rows).to_have_count(25)


def test_a_model_node_a_loop_and_on_reject_are_followed_and_answered(page, product):
    draft = {"id": "draft", "prompt": "Draft on $inputs.topic.", "allowed_tools": ["mcp__workflow__list"]}
    loop = {"prompt": "Polish it. $LOOP_USER_INPUT", "until": "DONE", "max_iterations": 3}
    loop |= {"interactive": True, "gate_message": "Keep $LOOP_PREV_OUTPUT"}
    ask = approval(message="Ship it?")
    ask["approval"]["on_reject"] = {"prompt": "Rework for $REJECTION_REASON", "max_attempts": 1}
    top = {"interactive": True, "inputs": {"topic": {"type": "string"}}}
    save(product.home, "essay", draft, {"id": "polish", "loop": loop}, ask, **top)
    open_list(page)
    page.get_by_role("link", name="essay").click()
    expect(page).to_have_title("Start essay · keelson-mcp")
    page.get_by_role("textbox", name="topic").fill("tides")
    page.get_by_role("button", name="Start").click()

    expect(page.get_by_text("Keep First pass.")).to_be_visible()
    confirm(page, "Approve", "warmer")
    expect(page.get_by_text("Ship it?")).to_be_visible()
    confirm(page, "Reject", "brevity")
    expect(view(page, "Log of ask")).to_contain_text(
        re.compile(r"paused <==\s+Did this:.*Rework for brevity")
    )
    confirm(page, "Reject", "still long")
    expect(node(page, "ask")).to_contain_text("rejected")
    expect(view(page, "Error of ask")).to_contain_text("still long")

    node(page, "polish").click()
    expect(view(page, "Log of polish")).to_contain_text(re.compile(r"First pass[\s\S]*Second pass"))
    expect(view(page, "Output of polish").locator("pre")).to_have_text("Second pass.")
    node(page, "draft").click()
    expect(view(page, "Log of draft")).to_contain_text("mcp__workflow__list succeeded")
    expect(view(page, "Output of draft").locator("pre")).to_have_text("A draft on tides.")
    confirm(page, "Resume")
    confirm(page, "Approve")
    expect(status(page)).to_have_text("succeeded")


def test_a_project_s_workflows_are_said_to_lack_trust(page, product):
    save(product.project / ".keelson", "theirs", bash("a", "true"))
    open_list(page)
    workflows = page.get_by_role("region", name="Workflows")
    expect(workflows).to_contain_text(re.compile(f"not trusted.*keelson-mcp trust {product.project}"))
    product.data("trust", "--yes")
    workflows.get_by_role("button", name="Read again").click()
    expect(workflows.get_by_role("link", name="theirs")).to_be_visible()
    expect(workflows).not_to_contain_text("not trusted")


def test_a_long_description_is_marked_as_cut_and_leads_to_the_whole(product, page):
    description = "Sums up the tides\nof one harbour.\n\n" + "It reads each table. " * 100 + "Not for rivers."
    save(product.home, "wordy", bash("a", "true"), description=description)
    page.reload()
    open_list(page)
    page.get_by_role("link", name="Sums up the tides of one harbour. It reads each table.").filter(
        has_text="…"
    ).click()
    expect(page.locator(".card")).to_contain_text("Not for rivers.")
