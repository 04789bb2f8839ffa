import json
import shlex
import subprocess
from pathlib import Path

from tests.support.waiting import eventually


def stand_in(keelson, script):
    """Put a `systemctl` first on the PATH, in a folder whose name needs quoting in a unit."""
    (folder := keelson.root / '100% "odd"').mkdir()
    (folder / "systemctl").write_text(f"#!/bin/sh\n{script}\n")
    (folder / "systemctl").chmod(0o755)
    keelson.env["PATH"] = f"{folder}:{keelson.env['PATH']}"


def test_the_unit_serves_this_home_and_can_be_removed(keelson):
    stand_in(keelson, 'echo "$*" >> "$HOME/calls"')
    installed = keelson.data("service", "install", API_KEY="not-to-be-stored")
    unit, name = Path(installed["path"]), installed["unit"]
    assert unit.parent == keelson.user_home / ".config/systemd/user"
    settings = dict(line.split("=", 1) for line in unit.read_text().splitlines() if "=" in line)
    env = dict(word.split("=", 1) for word in shlex.split(settings["Environment"].replace("%%", "%")))
    assert env == {variable: keelson.env[variable] for variable in ("KEELSON_HOME", "PATH", "LANG")}

    env |= {variable: keelson.env[variable] for variable in ("HOME", "XDG_RUNTIME_DIR", "HF_HUB_OFFLINE")}
    with subprocess.Popen(shlex.split(settings["ExecStart"]), env=env, cwd=keelson.user_home) as host:
        try:
            eventually(lambda: keelson.cli("status").returncode == 0)
            assert not keelson.data("service", "install")["started"]
            assert keelson.data("stop")["pid"] == host.pid
            assert host.wait(30) == 0  # So systemd does not restart it.
        finally:
            host.kill()

    assert keelson.data("service", "uninstall")["removed"] and not unit.exists()
    calls = [call for call in (keelson.user_home / "calls").read_text().splitlines() if "reload" not in call]
    assert calls == [f"--user {verb} {name}" for verb in ("enable --now", "enable", "disable --now")]


def test_without_a_user_manager_nothing_is_installed(keelson):
    stand_in(keelson, "echo Failed to connect to bus >&2; exit 1")
    assert "Failed to connect to bus" in json.loads(keelson.cli("service", "install").stdout)["error"]
    assert not (keelson.user_home / ".config").exists()
