import json
import os
import subprocess
import sys

import pytest

from keelson_mcp.cli import main
from keelson_mcp.version import VERSION


def test_version(keelson):
    assert keelson.run("--version").stdout == f"keelson-mcp {VERSION}\n"
    assert keelson.data("--version") == {"version": VERSION}


@pytest.mark.parametrize(
    ("words", "named"),
    [
        (["--json"], "Name a command"),
        (["--json", "statsu"], "'status'"),
        (["status", "--loud", "--json"], "--loud. See"),
        (["--json", "logs", "x", "-n", "0"], "keelson-mcp logs --help"),
        (["--json", "stdio"], "--only"),
    ],
)
def test_a_usage_error_is_one_json_document_and_starts_no_host(keelson, words, named):
    done = keelson.run(*words)
    printed = json.loads(done.stdout)
    assert (done.returncode, printed.pop("code"), done.stderr) == (2, "bad_arguments", "")
    assert list(printed) == ["error"] and named in printed["error"]
    assert list(keelson.home.iterdir()) == [keelson.config]


def test_a_person_gets_errors_on_stderr(keelson):
    done = keelson.run("statsu")
    assert (done.returncode, done.stdout) == (2, "")
    assert done.stderr.startswith("error: No such command 'statsu'.")


@pytest.mark.parametrize("words", [["--version"], ["--help"], ["--json", "statsu"]])
def test_a_closed_pipe_is_quiet(keelson, words):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as closed:
        done = subprocess.run(
            [keelson.program, *words], stdout=closed, stderr=subprocess.PIPE, env=keelson.env
        )
    assert (done.returncode, done.stderr) == (141, b"")


@pytest.mark.parametrize("group", [[], *([group.info.name] for group in main._GROUPS)], ids=str)
def test_help_cuts_no_summary_short(keelson, group):
    commands = keelson.run(*group, "--help").stdout.partition("Commands:")[2]
    assert commands and "..." not in commands


def test_no_command_imports_anything_heavy_at_module_level():
    probe = "import sys, keelson_mcp.cli.main; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", probe], capture_output=True, text=True, check=True).stdout
    heavy = {"apsw", "asyncio", "jsonschema", "keyring", "mcp", "pydantic", "rich", "tomlkit"}
    assert heavy.isdisjoint(loaded.split())
