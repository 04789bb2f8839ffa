"""`secret` as a person uses it, with a real host and the file backend."""

import json
import os
import pty
import subprocess
import termios

import pytest

from keelson_mcp.vault.vault import MAX_VALUE_BYTES

TOKEN = "hunter2-correct-horse"


@pytest.fixture
def keelson(keelson):
    keelson.env["XDG_RUNTIME_DIR"] = str(keelson.root)  # It has no bus, so no keyring is within reach.
    return keelson.configure(vault={"backend": "file"})


def stored(keelson):
    file = keelson.home / "secrets.json"
    return json.loads(file.read_bytes()) if file.exists() else {}


def at_the_prompt(keelson, typed):
    """Run `secret set a` on a terminal. Returns its exit status and all that the terminal showed."""
    screen, terminal = pty.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), terminal)
    command, shown = [keelson.program, "secret", "set", "a"], b""
    try:
        with subprocess.Popen(command, env=keelson.env, cwd=keelson.project, **streams) as process:
            while b"(hidden): " not in shown:
                shown += os.read(screen, 4096)
            os.write(screen, typed.encode())
        assert termios.tcgetattr(terminal)[3] & termios.ECHO
        os.write(terminal, b"\0")
        while not shown.endswith(b"\0"):
            shown += os.read(screen, 4096)
    finally:
        os.close(screen)
        os.close(terminal)
    return process.returncode, shown.decode()


def test_set_list_and_remove_never_show_or_record_the_value(keelson):
    done = keelson.run("secret", "set", "github", input=f"{TOKEN}\n")
    assert done.stdout == "Stored github in the file vault. Use it as ${secret:github}.\n"
    assert stored(keelson) == {"github": TOKEN}
    assert keelson.run("secret", "list").stdout == "github\n"
    assert keelson.data("secret", "remove", "github") == {"name": "github", "backend": "file"}
    assert keelson.data("secret", "list") == {"names": [], "backend": "file"}
    assert keelson.run("secret", "remove", "github").returncode == 4
    assert [f for f in keelson.root.rglob("*") if f.is_file() and TOKEN.encode() in f.read_bytes()] == []


def test_piped_input_loses_only_a_byte_order_mark_and_one_line_end(keelson):
    piped = {"bare": "token", "windows": "\ufefftoken\r\n", "pem": " one\r\ntwo\n\n"}
    for name, text in piped.items():
        keelson.data("secret", "set", name, input=text)
    assert stored(keelson) == {"bare": "token", "windows": "token", "pem": " one\r\ntwo\n"}


def test_the_prompt_hides_what_is_typed(keelson):
    status, shown = at_the_prompt(keelson, f"{TOKEN}x\x7f\r")
    assert (status, stored(keelson)) == (0, {"a": TOKEN})
    assert TOKEN not in shown


@pytest.mark.parametrize("pasted", [f"{TOKEN}\r{TOKEN}", TOKEN * 250 + "\r"], ids=["lines", "long"])
def test_a_paste_that_the_prompt_would_cut_is_refused(keelson, pasted):
    status, shown = at_the_prompt(keelson, pasted)
    assert (status, stored(keelson)) == (2, {})
    assert "secret set a < FILE" in shown
    assert TOKEN not in shown


@pytest.mark.parametrize(
    "words", [["a", TOKEN], ["a", f"--value={TOKEN}"], ["a", f"--{TOKEN}"], [f"a={TOKEN}"]]
)
def test_a_value_on_the_command_line_is_refused_and_not_repeated(keelson, words):
    done = keelson.run("secret", "set", *words, input="piped")
    assert (done.returncode, stored(keelson)) == (2, {})
    assert "`keelson-mcp secret set " in done.stderr
    assert TOKEN not in done.stdout + done.stderr


@pytest.mark.parametrize(
    ("text", "cause"), [("\n", "is empty"), ("x" * 3 * MAX_VALUE_BYTES, "64 KiB")], ids=["empty", "long"]
)
def test_an_unusable_value_is_refused(keelson, text, cause):
    done = keelson.run("secret", "set", "a", input=text)
    assert done.returncode == 2
    assert cause in done.stderr


def test_with_no_keyring_the_refusal_names_the_file_vault(keelson):
    done = keelson.configure().cli("secret", "set", "a", input=TOKEN)
    answer = json.loads(done.stdout)
    assert (done.returncode, answer["code"], stored(keelson)) == (1, "keyring_unavailable", {})
    assert 'backend = "file"' in answer["error"]
