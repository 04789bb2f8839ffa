"""`service`: keep the host running through a systemd user unit."""

import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import typer

from keelson_mcp.cli.host_client import HostClient, home_path
from keelson_mcp.cli.output import emit
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.transports.stdio import host_launcher

app = typer.Typer(name="service", help="Keep the host running, through a systemd user unit.")

# `KillMode=mixed` lets the host end its own children, and `on-failure` lets `keelson-mcp stop` stop it.
_UNIT = """\
# Written by `keelson-mcp service install`. Keep changes of your own in `systemctl --user edit`.
[Unit]
Description=keelson-mcp host
StartLimitIntervalSec=0

[Service]
ExecStart={python} -E -P -X utf8 -m keelson_mcp serve
Environment={variables}
Restart=on-failure
RestartSec=10
KillMode=mixed

[Install]
WantedBy=default.target
"""


@app.command()
def install() -> None:
    """Start the host now and at each login, and again if it fails."""
    from keelson_mcp.system.atomic_write import replace_file

    path, kept_pid = _unit_path(), _persistent_host()
    kept = {name: os.environ[name] for name in ("PATH", "LANG") if name in os.environ}
    variables = (f"{name}={value}" for name, value in ({"KEELSON_HOME": home_path()} | kept).items())
    text = _UNIT.format(python=_quoted(sys.executable), variables=" ".join(map(_quoted, variables)))
    _systemctl("daemon-reload")  # Without a user manager, this fails before anything is written.
    path.parent.mkdir(parents=True, exist_ok=True)
    replace_file(path, os.fsencode(text), mode=0o644)
    _systemctl("daemon-reload")
    _systemctl("enable", *([] if kept_pid else ["--now"]), path.name)
    state = (
        f"The running host (pid {kept_pid}) is kept. To replace it, run `keelson-mcp stop` and this again."
        if kept_pid
        else f"It is starting: `systemctl --user status {path.name}` shows it."
    )
    lines = f"Installed {path}.", state, "To keep it running after you log out, run `loginctl enable-linger`."
    emit({"unit": path.name, "path": str(path), "started": not kept_pid}, "\n".join(lines))


@app.command()
def uninstall() -> None:
    """Stop the service and remove its unit. The host starts on demand again."""
    path = _unit_path()
    if existed := path.exists():
        _systemctl("disable", "--now", path.name)
        path.unlink()
        _systemctl("daemon-reload")
    text = f"Removed {path}." if existed else "The service is not installed."
    emit({"unit": path.name, "path": str(path), "removed": existed}, text)


def _unit_path() -> Path:
    """Each keelson home has a unit of its own."""
    import hashlib

    home, config = home_path(), os.environ.get("XDG_CONFIG_HOME", "")
    digest = hashlib.sha256(os.fsencode(home)).hexdigest()[:8]
    name = "keelson-mcp" if home == host_launcher.home_path({}) else f"keelson-mcp-{digest}"
    return (
        Path(config) if os.path.isabs(config) else Path.home() / ".config"
    ) / f"systemd/user/{name}.service"


def _persistent_host() -> int | None:
    """The pid of a host that `serve` would not take over from."""
    with suppress(Refusal), HostClient(start=False) as host:
        return host.pid if host.is_persistent else None
    return None


def _quoted(word: str) -> str:
    """One word of a unit file, as systemd.syntax(7) reads it."""
    escapes = {"\\": "\\\\", '"': '\\"', "%": "%%", "\n": "\\n", "\r": "\\r"}
    return f'"{word.translate(str.maketrans(escapes))}"'


def _systemctl(*arguments: str) -> None:
    command = ["systemctl", "--user", *arguments]
    remedy = "Without a systemd user session, run `keelson-mcp start` at login."
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    except FileNotFoundError:
        raise Refusal("no_systemd", "There is no `systemctl` on the PATH.", remedy) from None
    if done.returncode:
        raise Refusal(
            "service_failed", f"`{' '.join(command)}` failed: {done.stderr.strip().rstrip('.')}.", remedy
        )
