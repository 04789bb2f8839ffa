"""`add` and `import` propose what a server was denied at startup; `connect` and `doctor` respect it."""

import json
import pty
import shlex
import subprocess
import sys
import tomllib

import pytest

from tests.support.keelson import FIXTURES
from tests.support.programs import program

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
