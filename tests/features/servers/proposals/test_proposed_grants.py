import json
import shutil
import sys
import tomllib

import pytest

from keelson_mcp.features.servers.proposals.moved_data import carry_over
from keelson_mcp.features.servers.proposals.proposed_grants import propose
from keelson_mcp.features.servers.proposals.recipes import invocation, recognise
from keelson_mcp.settings.home import Home
from keelson_mcp.settings.servers import ServerEntry
from tests.support.keelson import FIXTURES

MEMORY = "@modelcontextprotocol/server-memory"
FILESYSTEM = "@modelcontextprotocol/server-filesystem"


def write(path, text="", mode=0o644):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(mode)
    return path


@pytest.fixture
def proposed(keelson):
    """Proposes for a command line in which HOME and HERE stand for the user's home and project."""
    for name in ("npx", "uvx", "uv", "node", "python3", "bunx", "go", "java", "server"):
        write(keelson.root / "bin" / name, mode=0o755)
    for name in ("docs/a.md", "run/a", "tool.js"):
        write(keelson.project / name)
    for name in ("notes/a.md", "app/pyproject.toml", "app/settings.json", "data/app.db", ".config/a"):
        write(keelson.user_home / name)
    spellings = {"HOME": str(keelson.user_home), "HERE": str(keelson.project)}

    def respell(value, pairs):
        text = json.dumps(value)
        for old, new in pairs:
            text = text.replace(old, new)
        return json.loads(text)

    def proposed(line, **keys):
        command, *args = line.split()
        entry = respell({"command": command, "args": args, **keys}, spellings.items())
        env = {"HOME": str(keelson.user_home), "NOTES": str(keelson.user_home)}
        env["PATH"] = f"{keelson.root}/bin:/usr/local/bin:/usr/bin:/bin"
        where = {"id": "s", "folder": keelson.project, "env": env, "home": Home.at(keelson.home)}
        before = json.dumps(entry)
        proposal = propose(entry, **where)
        assert json.dumps(entry) == before
        ServerEntry.model_validate(proposal.entry)
        assert propose(proposal.entry, **where).entry == proposal.entry
        proposal.entry.update(respell(proposal.entry, [pair[::-1] for pair in spellings.items()]))
        return proposal

    return proposed


@pytest.mark.parametrize(
    ("line", "name"),
    [
        (f"npx -y {MEMORY}", "memory"),
        (f"/opt/node/bin/npx --yes {MEMORY}@2026.1.26", "memory"),
        (f"npx -y -p {MEMORY}@latest mcp-server-memory", "memory"),
        (f"npm exec --yes -- {MEMORY}", "memory"),
        (f"pnpm dlx {MEMORY}", "memory"),
        (f"node /usr/lib/node_modules/{MEMORY}/dist/index.js", "memory"),
        ("./node_modules/.bin/mcp-server-memory", "memory"),
        ("bunx @playwright/mcp@latest --headless", "playwright"),
        ("uvx mcp-server-git@1.0 -r .", "git"),
        ("uvx --python 3.12 --from mcp-server-git==1.0 mcp-server-git", "git"),
        ("uv tool run mcp-server-time>=1", "time"),
        ("uv --directory /src run mcp-server-git", "git"),
        ("uv run python -m mcp_server_fetch", "fetch"),
        ("pipx run mcp-server-fetch", "fetch"),
        ("python3.12 -u -m mcp_server_time", "time"),
        (f"npx {MEMORY}-plus", None),
        ("npx @other/mcp-server-git", None),
        ("server mcp-server-git", None),
        ("python", None),
    ],
)
def test_a_server_is_recognised_however_it_is_launched(line, name):
    command, *args = line.split()
    assert (recognise(invocation(command, args).program) or [None])[0] == name


@pytest.mark.parametrize(
    ("line", "keys", "sandbox"),
    [
        ("server HOME/notes", {}, {"write": ["HOME/notes"]}),
        ("server --root=~/notes/", {}, {"write": ["HOME/notes/"]}),
        ("server ${env:NOTES}/notes", {}, {"write": ["${env:NOTES}/notes"]}),
        ("server --read-only HOME/notes", {}, {"read": ["HOME/notes"]}),
        ("server --config HOME/app/settings.json", {}, {"read": ["HOME/app/settings.json"]}),
        ("server --db-path HOME/data/new.db", {}, {"write": ["HOME/data"]}),
        ("server sqlite:///HOME/data/app.db", {}, {"write": ["HOME/data"]}),
        ("server .", {}, {"write": ["${project}"]}),
        ("server ${project}/docs", {}, {"write": ["${project}/docs"]}),
        ("server --dir docs", {}, {"write": ["HERE/docs"]}),
        ("server ./docs", {"projects": ["HERE"]}, {"write": ["${project}/docs"]}),
        ("server", {"env": {"VAULT": "HOME/notes"}}, {"write": ["HOME/notes"]}),
        ("server", {"env": {"PYTHONPATH": "HOME/app:HOME/notes"}}, {"read": ["HOME/app", "HOME/notes"]}),
        ("server", {"cwd": "~/app"}, {"read": ["HOME/app"]}),
        ("uv --directory HOME/app run tool.js", {}, {"write": ["HOME/app"]}),
        ("uv run --project=HOME/app serve", {}, {"write": ["HOME/app"]}),
        ("uv run serve", {"cwd": "HOME/app"}, {"write": ["HOME/app"]}),
        ("uvx --from HOME/app serve", {}, {"read": ["HOME/app"]}),
        ("npx HOME/app", {}, {"read": ["HOME/app"]}),
        ("java -cp HOME/app Main -p HOME/notes", {}, {"read": ["HOME/app"], "write": ["HOME/notes"]}),
        ("java --class-path=HOME/app/*:docs Main", {}, {"read": ["HOME/app", "HERE/docs"]}),
        ("go -C HOME/app run . HOME/notes", {}, {"read": ["HOME/app"], "write": ["HOME/notes"]}),
        ("go run -C=HOME/app ./docs", {}, {"read": ["HOME/app"]}),
        ("go run -tags a .", {}, {"read": ["${project}"]}),
        ("node tool.js run /api/v1 owner/repo https://a.test/b.db ${secret:key} /usr/bin/env", {}, None),
        (f"npx {FILESYSTEM} docs", {}, {"write": ["HERE/docs"], "network": False}),
        (f"npx {FILESYSTEM}", {}, {"write": ["${project}"], "network": False}),
        ("uvx mcp-server-git", {}, {"write": ["${project}"]}),
        (f"bunx {MEMORY}", {}, None),
        ("server postgres://a:b@localhost/db", {"sandbox": {"network": []}}, {"network": ["localhost:5432"]}),
        # What the user stated wins.
        ("server HOME/notes", {"sandbox": {"read": ["HOME/notes"]}}, {"read": ["HOME/notes"]}),
        ("server HOME", {"sandbox": {"read": ["HOME/notes"]}}, {"read": ["HOME/notes"]}),
        ("uvx mcp-server-git", {"sandbox": {"read": ["${project}"]}}, {"read": ["${project}"]}),
        ("uvx mcp-server-time", {"sandbox": {"network": True}}, {"network": True}),
        ("server HOME", {"sandbox": False}, False),
    ],
)
def test_inferred_grants(proposed, line, keys, sandbox):
    proposal = proposed(line, **keys)
    assert (proposal.entry.get("sandbox"), proposal.problems) == (sandbox, [])


def test_an_entry_for_every_project_does_not_run_a_repository_s_script(proposed):
    assert proposed("node ./tool.js").entry["args"] == ["HERE/tool.js"]
    assert proposed("node ./tool.js", projects=["HERE"]).entry["args"] == ["${project}/tool.js"]


@pytest.mark.parametrize(
    ("line", "keys", "said"),
    [
        ("server", {"cwd": "C:\\Users\\a"}, "`cwd` names the Windows path C:\\Users\\a"),
        ("server --root=D:/work", {}, "Windows path D:/work"),
        ("cmd /c npx thing", {}, "Windows command"),
        ("absent", {}, "'absent' is not on PATH"),
        ("./absent", {}, "project/absent does not exist"),
        ("node ./absent.js", {}, "project/absent.js does not exist"),
        ("server", {"cwd": "~/absent"}, "user/absent does not exist"),
        (f"npx {FILESYSTEM} ~", {}, "narrower folder"),
        ("server --config HOME/.config", {}, "would expose credentials"),
        (f"npx {MEMORY}", {"env": {"MEMORY_FILE_PATH": "HOME/memory.json"}}, "move the data"),
        ("npx @playwright/mcp --extension", {}, "Take --extension out"),
        ("server postgresql:///db", {}, "localhost:5432"),
        ("server redis://:pw@127.0.0.1:7000", {"sandbox": {"network": False}}, '["localhost:7000"]'),
    ],
)
def test_what_cannot_work_is_named_and_never_unconfined(proposed, line, keys, said):
    proposal = proposed(line, **keys)
    assert len(proposal.problems) == 1 and said in proposal.problems[0]
    assert proposal.entry.get("sandbox") is not False


def test_an_editable_install_s_source_is_granted(proposed, keelson):
    venv, source = keelson.root / "venv", write(keelson.user_home / "app/tides/__init__.py").parent
    finder = venv / "lib/python3.12/site-packages/__editable___tides_1_finder.py"
    write(finder, f"MAPPING: dict[str, str] = {{'tides': {str(source)!r}}}\n")
    command = write(venv / "bin/tides", mode=0o755)
    assert proposed(str(command)).entry["sandbox"] == {"read": ["HOME/app/tides"]}


def test_a_recipe_yields_to_the_entry(proposed):
    entry = proposed(f"npx {MEMORY}", share="project", env={"MEMORY_FILE_PATH": "HOME/data/m.json"}).entry
    assert (entry["share"], entry["concurrency"], entry["keeps_state"]) == ("project", 1, False)
    assert (entry["env"]["MEMORY_FILE_PATH"], entry["sandbox"]["write"]) == (
        "HOME/data/m.json",
        ["HOME/data"],
    )
    args = proposed("npx @playwright/mcp --browser=firefox --user-data-dir HOME/data").entry["args"]
    assert args[1:] == ["--browser=firefox", "--user-data-dir", "HOME/data", "--no-sandbox"]


def test_memories_from_every_npx_folder_are_carried_over_once(proposed, keelson):
    cache, kept = keelson.user_home / ".npm/_npx", keelson.home / "servers/s/memory.jsonl"
    old = write(cache / "1/node_modules" / MEMORY / "dist/memory.json", '{"a":1}\n{"b":2}')
    write(cache / "2/node_modules" / MEMORY / "dist/memory.jsonl", '{"b":2}\n{"c":3}')
    proposal = proposed(f"npx -y {MEMORY}")
    assert not kept.parent.exists()
    carry_over(proposal.copies, Home.at(keelson.home))
    assert kept.read_text() == '{"a":1}\n{"b":2}\n{"c":3}' and old.exists()
    kept.write_text("newer")
    carry_over(proposal.copies, Home.at(keelson.home))
    assert kept.read_text() == "newer" and proposed(f"npx -y {MEMORY}").copies == []


def test_an_installed_server_s_memories_are_found_through_its_link(proposed, keelson):
    package = write(keelson.root / "lib/node_modules" / MEMORY / "package.json").parent
    (keelson.root / "bin/remember").symlink_to(write(package / "dist/index.js", mode=0o755))
    files = [write(package / "dist" / name) for name in ("memory.jsonl", "work/mine.json")]
    assert [copy.source for copy in proposed("remember").copies] == files[:1]
    named = proposed("remember", env={"MEMORY_FILE_PATH": "work/mine.json"})
    assert [copy.source for copy in named.copies] == files[1:]
    assert named.entry["env"]["MEMORY_FILE_PATH"] == "${home}/mine.json"


def test_add_shows_its_grants_and_outlasts_the_shell_s_path(keelson):
    tools, runtime, notes = (keelson.root / name for name in ("tools", "runtime", "notes"))
    script = (FIXTURES / "fault_server.py").read_text()
    write(tools / "tides", f"#!/usr/bin/env python3.99\n{script}", 0o755)
    runtime.mkdir(), notes.mkdir()
    (runtime / "python3.99").symlink_to(sys.executable)
    done = keelson.run("add", "a", "--env", f"NOTES={notes}", "--", "tides", "a", PATH=f"{tools}:{runtime}")
    assert done.returncode == 0 and f"May write {notes}: NOTES names it." in done.stdout, done.stderr
    assert keelson.connect(PATH="/usr/bin:/bin").call("mcp__a__echo", text="hi") == "hi"


def test_add_changes_nothing_if_the_server_cannot_work(keelson):
    done = keelson.run("add", "a", "--", shutil.which("true"), keelson.user_home)
    assert done.returncode == 1 and "narrower folder" in done.stderr
    assert "servers" not in tomllib.loads(keelson.config.read_text())
