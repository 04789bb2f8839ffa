"""`add` and `import` propose what a server was denied at startup; `connect` and `doctor` respect it."""

import json
import pty
import re
import shlex
import subprocess
import sys
import tomllib

import pytest
import tomlkit

from tests.support.keelson import FIXTURES, child
from tests.support.programs import program
from tests.support.remote import Scripted, serving

SERVER = [sys.executable, str(FIXTURES / "snippet_server.py")]


def needs(path):
    """A snippet with which the server dies at its start unless it can read the file."""
    return f"open({str(path)!r})"


def tries(path):
    return f"with contextlib.suppress(OSError): {needs(path)}"


def at_terminal(keelson, answers, *args):
    """Run a command to which these lines are typed. Gives the questions that it asked, and its output."""
    keyboard, terminal = pty.openpty()
    with open(keyboard, "wb", buffering=0) as keys, open(terminal) as stdin:
        keys.write("".join(f"{line}\n" for line in [*answers, *"nnnnn"]).encode())
        options = {"env": keelson.env, "cwd": keelson.project, "timeout": 90}
        done = subprocess.run(
            [keelson.program, *args], stdin=stdin, capture_output=True, text=True, **options
        )
    assert done.returncode == 0, done.stderr
    return [part.splitlines()[-1] for part in done.stderr.split(" [y/N] ")[:-1]], done.stdout


def sandbox(keelson, id="s"):
    return tomllib.loads(keelson.config.read_text())["servers"][id].get("sandbox", {})


def in_claude(keelson, **snippets):
    servers = {id: {"command": SERVER[0], "args": [SERVER[1], code]} for id, code in snippets.items()}
    return keelson.user_file(".claude.json", json.dumps({"mcpServers": servers}))


@pytest.mark.parametrize("folder", [".notes", ".config/notes-mcp", "Notes"])
def test_import_offers_its_existing_folder_in_the_home_for_writing(keelson, folder):
    settings = keelson.user_file(f"{folder}/settings")
    in_claude(keelson, notes=needs(settings))
    (_, question), output = at_terminal(keelson, "yy", "import")
    assert question == (
        f"As it started, notes was denied reading {settings}. "
        f"Let it write {settings.parent}, which seems to be its own folder?"
    )
    assert "notes: 3 tools" in output and "still denies" not in output
    keelson.connect().call("mcp__notes__run", code=f"open('{settings.parent}/new', 'w')")
    assert (settings.parent / "new").exists()


def test_a_folder_with_its_name_is_not_offered_if_it_holds_the_project(keelson):
    beside, project = keelson.user_file("work/beside.txt"), keelson.user_file("work/app/a").parent
    keelson.data("add", "work", "--yes", "--", *SERVER, needs(beside), cwd=project)
    assert sandbox(keelson, "work") == {"read": [str(beside)]}


def test_a_server_that_dies_at_each_denial_is_tried_until_it_starts(keelson):
    files = [keelson.user_file(f".{name}/a") for name in ("one", "two", "three")]
    added = keelson.data("add", "s", "--yes", "--", *SERVER, *map(needs, files))
    folders = [str(path.parent) for path in files]
    assert [grant["path"] for grant in added["granted"]] == folders
    assert (sandbox(keelson), len(added["tools"]), added["denied"]) == ({"read": folders}, 3, [])


def test_what_the_user_refused_is_not_asked_again(keelson):
    one, two = keelson.user_file(".one/a"), keelson.user_file(".two/a")
    questions, output = at_terminal(keelson, "ny", "add", "s", "--", *SERVER, tries(one), tries(two))
    assert len(questions) == 2 and sandbox(keelson) == {"read": [str(two.parent)]}
    assert f"still denies reading {one}. To allow it: keelson-mcp grant s --read {one.parent}" in output


def test_the_question_says_that_the_project_means_every_project(keelson):
    (question,), _ = at_terminal(keelson, "y", "add", "s", "--", *SERVER, "open('state', 'w')")
    assert question.endswith("Let it write ${project}, which is each project that it is used in?")
    assert sandbox(keelson) == {"write": ["${project}"]}


def test_a_credential_is_never_proposed(keelson):
    config, key = keelson.user_file(".kube/config"), keelson.user_file(".ssh/id")
    done = keelson.run("add", "kube", "--yes", "--", *SERVER, tries(config), tries(key))
    assert sandbox(keelson, "kube") == {}
    assert f"credentials. If it is for them: keelson-mcp grant kube --read {config}" in done.stdout
    assert f"{key}. No grant can allow it." in done.stdout


def test_add_with_no_terminal_grants_nothing(keelson):
    settings = keelson.user_file(".s/settings")
    done = keelson.run("add", "s", "--", *SERVER, needs(settings), input="y\n")
    assert done.returncode == 1 and f"keelson-mcp grant s --read {settings.parent}" in done.stderr
    assert sandbox(keelson) == {}


def test_replace_keeps_the_clients_entry_until_nothing_is_denied(keelson):
    config = keelson.user_file(".kube/config")
    client, command = in_claude(keelson, s=tries(config), fine="pass"), f"keelson-mcp grant s --read {config}"
    keelson.data("import", "--yes")

    assert f"denies reading {config}" in keelson.run("connect", "claude", "--replace").stdout
    assert set(json.loads(client.read_text())["mcpServers"]) == {"keelson", "s"}
    assert command in keelson.run("doctor").stdout

    keelson.data(*shlex.split(command)[1:])
    keelson.data("connect", "claude", "--replace")
    assert set(json.loads(client.read_text())["mcpServers"]) == {"keelson"}
    assert str(config) not in keelson.run("doctor").stdout


def test_a_go_module_is_only_read_and_runs_from_any_project(keelson):
    module = keelson.user_file("app/go.mod", "module app\n").parent
    keelson.user_file("app/main.go", 'package main\nfunc main() { println("the module ran") }\n')
    assert "the module ran" in keelson.run("add", "s", "--", program("go"), "run", ".", cwd=module).stderr
    assert sandbox(keelson) == {"read": [str(module)]}
    assert "the module ran" in keelson.run("restart", "s").stderr


def test_add_leaves_a_relative_package_alone_once_go_has_moved(keelson):
    module, go = keelson.user_file("app/go.mod").parent, keelson.user_file("bin/go", "#!/bin/sh\n")
    go.chmod(0o755)  # A stand-in, as Go has had -C only since 1.20.
    keelson.run("add", "s", "--", go, "-C", "../user/app", "run", ".")
    assert tomllib.loads(keelson.config.read_text())["servers"]["s"]["args"] == [
        "-C",
        str(module),
        "run",
        ".",
    ]
    assert sandbox(keelson) == {"read": [str(module)]}


NOTES_ITS_FOLDER = "import os, sys; print('started in', os.getcwd(), file=sys.stderr)"


def started_in(keelson):
    """The folders in which a server that `NOTES_ITS_FOLDER` has started."""
    logs = "".join(path.read_text() for path in keelson.home.rglob("*.log"))
    return set(re.findall(r"started in (/\S+)", logs))


def test_import_and_connect_do_not_try_a_server_that_is_off_in_this_project(keelson):
    state = in_claude(keelson, s=NOTES_ITS_FOLDER)
    off = {str(keelson.project): {"disabledMcpServers": ["s"]}}
    state.write_text(json.dumps(json.loads(state.read_text()) | {"projects": off}))
    imported, connected = keelson.run("import", "--yes"), keelson.run("connect", "codex")
    report = keelson.data("connect", "claude", "--replace")
    assert not started_in(keelson)
    assert "s: not tried. This project does not have" in imported.stdout
    assert "Not tried: 's'. This project does not have" in connected.stdout
    assert (report["failing"], list(report["not_tried"])) == ([], ["s"])
    assert "not tried. This project does not have" in report["clients"][0]["kept"][0]["reason"]


def test_a_server_is_tried_in_the_first_project_that_has_it(keelson):
    (other := keelson.root / "other").mkdir()
    entry, here = child("snippet_server.py", NOTES_ITS_FOLDER), str(keelson.project)
    limits = {"projects": [str(keelson.root / "gone"), here, str(other)], "except_projects": [here]}
    report = keelson.configure({"s": entry | limits, "never": entry | {"projects": []}}).data(
        "connect", "claude"
    )
    assert started_in(keelson) == {str(other)}
    assert list(report["not_tried"]) == ["never"]


def test_a_remote_server_is_not_told_of_a_project_that_does_not_have_it(keelson):
    with serving(server := Scripted()) as address:
        entry = {"url": f"http://{address}/mcp", "except_projects": [str(keelson.project)]}
        keelson.configure({"plain": entry, "told": entry | {"headers": {"X-Project": "${project}"}}})
        assert keelson.data("restart", "plain")["tools"]
        assert keelson.cli("restart", "told").returncode == 1
        assert not [seen for seen in server.seen if "x-project" in seen.headers]


def test_a_projects_own_entry_can_exclude_it(keelson):
    (config := keelson.project / ".keelson/config.toml").parent.mkdir()
    entry = child("snippet_server.py", NOTES_ITS_FOLDER, except_projects=[str(keelson.project)])
    config.write_text(tomlkit.dumps({"servers": {"s": entry}}))
    keelson.data("trust", "--yes")
    keelson.data("connect", "claude")
    assert not started_in(keelson)
