"""`demo`: run and check a call, a denial, a workflow and the ledger, on a real host in a temporary home."""

import sys
from collections.abc import Iterator
from contextlib import chdir, contextmanager
from pathlib import Path
from typing import NamedTuple

from keelson_mcp.cli.host_client import HostClient
from keelson_mcp.cli.output import emit, say
from keelson_mcp.cli.stop import stop_host
from keelson_mcp.cli.workflow_runs import follow
from keelson_mcp.contract.json import Json, text_of
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.settings.variables import literal
from keelson_mcp.system.plural import count

# The vault is a file here, so that nothing is left in the user's keychain.
_CONFIG = '[http]\nport = 0\n\n[vault]\nbackend = "file"\n'
_NO_SANDBOX = """\
Nothing can be confined here: {lacks}.
So the demo runs its own server and shell node with no sandbox, and cannot show the kernel denying a read.
Your servers, ribs and shell nodes are refused, unless you put `unconfined = true` at the top of config.toml.
"""
_NOTE = "High water at 06:42."
_DECOY = "not-a-real-key"
_WORKFLOW = """\
name: tide-notice
description: Read the tide table, take the time from it, and post that once someone agrees.
nodes:
  - id: table
    tool: mcp__files__read_file
    with: {path: $ARGUMENTS}
  - id: time
    depends_on: [table]
    bash: printf %s "${KEELSON_NODE_table_OUTPUT//[^0-9:]/}"
  - id: agree
    depends_on: [time]
    approval: {message: "Post that the boat leaves at $time.output?"}
returns: The boat leaves at $time.output.
"""


class DemoStep(NamedTuple):
    id: str
    title: str
    action: str
    outcome: str
    holds: bool


def demo() -> None:
    """Try a sandboxed server and a workflow in a temporary folder."""
    from keelson_mcp.guardian.linux.kernel import probe

    say("A real host in a temporary folder. It needs no key and no network.\n")
    if lacks := probe().lacks:
        say(_NO_SANDBOX.format(lacks=lacks), color="yellow")
    steps: list[DemoStep] = []
    with _temporary_folder() as folder:
        home = folder / "home"
        home.mkdir(mode=0o700)
        (home / "workflows").mkdir()
        (home / "workflows" / "tide-notice.yaml").write_text(_WORKFLOW)
        (project := folder / "project").mkdir()
        (home / "config.toml").write_text(f"unconfined = true\n{_CONFIG}" if lacks else _CONFIG)
        try:
            with chdir(project), HostClient(str(home)) as host:
                for step in _steps(host, folder, confined=not lacks):
                    steps.append(step)
                    _print_step(len(steps), step)
        finally:
            stop_host(str(home))
    ending = "Every step held. The host is stopped and its folder is gone.\n"
    ending += "Next: `keelson-mcp add ID -- COMMAND` puts a server of your own behind it."
    emit({"steps": [step._asdict() for step in steps], "kernel_lacks": lacks}, ending)


@contextmanager
def _temporary_folder() -> Iterator[Path]:
    """A temporary folder. It is kept after a failure, because the error may name a log in it."""
    from shutil import rmtree
    from tempfile import mkdtemp

    folder, failed = Path(mkdtemp(prefix="keelson-demo-")).resolve(), False
    try:
        yield folder
    except Refusal as refusal:
        if failed := refusal.code != "interrupted":
            say(f"The demo's folder is kept, with its logs: {folder}")
        raise
    finally:
        if not failed:
            rmtree(folder)


def _print_step(number: int, step: DemoStep) -> None:
    say(f"{number}. {step.title}", bold=True)
    say(f"   {step.action}")
    if not step.holds:
        raise Refusal("demo_failed", f"Step {number} ({step.title}) did not hold: {step.outcome}")
    say(f"   ✓ {step.outcome}\n", color="green")


def _steps(host: HostClient, folder: Path, *, confined: bool) -> Iterator[DemoStep]:
    note, decoy = folder / "notes" / "tides.txt", folder / "private" / "api-key.txt"
    for path, text in ((note, _NOTE), (decoy, _DECOY)):
        path.parent.mkdir()
        path.write_text(text)

    def add(id: str, sandbox: Json | bool) -> list[str]:
        script = Path(__file__).with_name("demo_server.py")
        entry = {"command": literal(sys.executable), "args": ["-I", literal(str(script))], "sandbox": sandbox}
        host.request("add_server", id=id, entry=entry)
        return list(host.request("restart_server", id=id)["tools"])

    def read(id: str, path: Path) -> tuple[str, str]:
        tool = f"mcp__{id}__read_file"
        answer = text_of(host.call(tool, {"path": str(path)}))
        return f"{tool} {path.relative_to(folder)}", answer.partition("\n")[0]  # Drop the grant advice.

    tools = add("files", {"read": [literal(str(note.parent))], "network": False})
    title = "Add a server that reads any file it is asked for, and grant it one folder"
    action = "add files --read notes --no-network -- python demo_server.py"
    yield DemoStep("add", title, action, f"It offers {', '.join(tools)}.", tools == ["mcp__files__read_file"])

    action, text = read("files", note)
    yield DemoStep("call", "Call it, as an agent would", action, text, text == _NOTE)

    if confined:
        action, text = read("files", decoy)
        title = "Ask it for a decoy key: the kernel says no"
        yield DemoStep("denial", title, action, text, text.startswith("EACCES"))

        add("unconfined", False)
        action, text = read("unconfined", decoy)
        title = "Without the sandbox, the same server hands the key over"
        yield DemoStep("control", title, action, text, text == _DECOY)

    yield _workflow(host, note)

    report = host.request("ledger_verify")
    outcome = f"{count(report['rows'], 'row')}, none edited, missing or cut off."
    yield DemoStep("ledger", "Verify the record of all this", "ledger verify", outcome, report["ok"])


def _workflow(host: HostClient, note: Path) -> DemoStep:
    id = host.request("workflow_run", name="tide-notice", arguments=str(note))["id"]
    run, who = follow(host, id, quiet=True), "You"
    if run["status"] == "paused":
        host.request("workflow_respond", id=id, decision="approve")
        run, who = follow(host, id, quiet=True), "With nobody to answer, the demo"
    rejected = run["nodes"][-1]["code"] == "rejected"
    outcome = f"{who} rejected, so the run stopped." if rejected else f"{who} approved. {run['result']}"
    holds = rejected or run["result"] == "The boat leaves at 06:42."
    title = "Run a workflow: a tool node, a shell node, then an approval"
    return DemoStep("workflow", title, "workflow run tide-notice", outcome if holds else run["error"], holds)
