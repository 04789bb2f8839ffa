"""The keyring backend against GNOME Keyring, on a session bus of the test's own.

Every environment here names a scratch bus or runtime folder, so none leads to the developer's keyring.
"""

import asyncio
import os
import shutil
import signal
import subprocess
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest
import secretstorage
from jeepney.bus_messages import message_bus
from jeepney.io.blocking import Proxy, open_dbus_connection

from keelson_mcp import Host
from keelson_mcp.contract.caller import Caller
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.contract.tool import Call
from keelson_mcp.settings.home import Home
from keelson_mcp.vault import keyring_backend
from keelson_mcp.vault import vault as vault_module
from keelson_mcp.vault.vault import MAX_VALUE_BYTES, Vault
from tests.support.programs import program
from tests.support.waiting import eventually

# It lists no service folders, so the bus starts nothing by itself.
BUS_CONFIG = """<busconfig><type>session</type><listen>{address}</listen><policy context="default">
<allow send_destination="*"/><allow receive_sender="*"/><allow own="*"/></policy></busconfig>"""
AWKWARD = ' {"token": "a\\nb\\\\"}\r\n[line]\n100%41 é🔑 '


class Desktop:
    """A login session: a bus, and on request a keyring."""

    def __init__(self, stack):
        self._stack = stack
        self.root = Path(stack.enter_context(tempfile.TemporaryDirectory()))  # Short enough for a socket.
        address = f"unix:path={self.root}/bus"
        self.env = {"DBUS_SESSION_BUS_ADDRESS": address, "XDG_RUNTIME_DIR": str(self.root)}
        config = self.root / "bus.conf"
        config.write_text(BUS_CONFIG.format(address=address))
        session = self._spawn("dbus-run-session", f"--config-file={config}", "--", "sh", "-c", "echo; cat")
        session.stdout.readline()
        self.connection = stack.enter_context(open_dbus_connection(address))
        self.bus = Proxy(message_bus, self.connection)

    def _spawn(self, *command):
        env = self.env | {"HOME": str(self.root), "PATH": os.environ["PATH"]}
        command = (program(command[0]), *command[1:])
        process = subprocess.Popen(command, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        return self._stack.enter_context(process)

    def start_keyring(self, password=b"password"):
        unlock = ["--unlock"] if password else []
        self.daemon = self._spawn("gnome-keyring-daemon", "--foreground", "--components=secrets", *unlock)
        self._stack.callback(self.daemon.kill)
        self.daemon.stdin.write(password)
        self.daemon.stdin.close()
        eventually(self._has_keyring)

    def stop_keyring(self):
        self.daemon.terminate()
        self.daemon.wait()
        eventually(lambda: not self._has_keyring())

    def _has_keyring(self):
        return self.bus.NameHasOwner("org.freedesktop.secrets")[0]

    def collection(self):
        return secretstorage.Collection(self.connection)

    def stored(self):
        return sorted(item.get_secret().decode() for item in self.collection().get_all_items())


@pytest.fixture
def session():
    with ExitStack() as stack:
        yield Desktop(stack)


@pytest.fixture
def desktop(session):
    session.start_keyring()
    return session


@pytest.fixture
def boot(tmp_path):
    """The vault of a host that has just started."""

    def boot(home="home", backend="keyring"):
        (tmp_path / home).mkdir(exist_ok=True)
        return Vault(Home(tmp_path / home), lambda: backend)

    return boot


@pytest.fixture
def no_bus(tmp_path):
    return {"XDG_RUNTIME_DIR": str(tmp_path)}


async def refused(awaitable, code):
    with pytest.raises(Refusal) as caught:
        await awaitable
    assert caught.value.code == code
    if code.startswith("keyring_"):
        assert 'backend = "file"' in caught.value.remedy
    return caught.value.message


async def test_a_secret_lives_in_the_keyring_and_not_in_the_home(desktop, boot, tmp_path):
    vault = boot()
    await vault.set("github", "first-token", desktop.env)
    await vault.set("github", "second-token", desktop.env)
    assert desktop.stored() == ["second-token"]
    assert all("-token" not in file.read_text() for file in (tmp_path / "home").iterdir())
    assert await boot().get("github", desktop.env) == "second-token"
    await vault.remove("github", desktop.env)
    assert (vault.names(), desktop.stored()) == ([], [])
    await refused(vault.get("github", desktop.env), "unknown_secret")


@pytest.mark.parametrize("password", [b"password", b""], ids=["encrypted", "passwordless"])
async def test_any_text_survives_a_restart_of_the_keyring(session, boot, password):
    if not password:
        folder = session.root / ".local/share/keyrings"
        folder.mkdir(parents=True)
        (folder / "login.keyring").write_text("[keyring]\ndisplay-name=login\n")
    session.start_keyring(password)
    values = {"awkward": AWKWARD, "json": '{"a": "b\\nc"}', "long": "x" * MAX_VALUE_BYTES}
    for name, value in values.items():
        await boot().set(name, value, session.env)
    session.stop_keyring()
    session.start_keyring(password)
    vault = boot()
    assert {name: await vault.get(name, session.env) for name in values} == values


async def test_concurrent_and_later_reads_cost_one_worker(desktop, boot, monkeypatch):
    for name in "ab":
        await boot().set(name, f"token-{name}", desktop.env)
    workers, run = [], keyring_backend._run_worker
    monkeypatch.setattr(keyring_backend, "_run_worker", lambda request: workers.append(1) or run(request))
    vault = boot()
    impatient, *reads = (asyncio.create_task(vault.get(name, desktop.env)) for name in "aabab")
    await asyncio.sleep(0)
    impatient.cancel()
    assert await asyncio.gather(*reads) == ["token-a", "token-b"] * 2
    assert await vault.get("a", desktop.env) == "token-a"
    assert (len(workers), vault.held) == (1, {"token-a", "token-b"})


async def test_a_caller_with_no_bus_address_reaches_the_keyring(desktop, boot, no_bus):
    await boot().set("a", "token", {"XDG_RUNTIME_DIR": str(desktop.root)})
    assert await boot().get("a", no_bus) == "token"


def test_an_empty_environment_means_the_users_bus_and_then_the_remembered_one():
    usual = f"unix:path=/run/user/{os.getuid()}/bus"
    assert keyring_backend.buses({}, "unix:path=/remembered") == (usual, "unix:path=/remembered")


async def test_a_locked_keyring_is_refused_without_a_prompt(desktop, boot):
    await boot().set("a", "token", desktop.env)
    desktop.collection().lock()
    desktop.bus.RequestName("org.gnome.keyring.SystemPrompter")  # A prompt would now wait for ever.
    vault = boot()
    await refused(vault.get("a", desktop.env), "keyring_locked")
    await refused(vault.set("b", "other", desktop.env), "keyring_locked")
    await refused(vault.remove("a", desktop.env), "keyring_locked")
    assert vault.names() == ["a"]
    desktop.stop_keyring()
    assert "org.freedesktop.secrets" in await refused(vault.get("a", desktop.env), "keyring_unavailable")
    desktop.start_keyring()
    assert await vault.get("a", desktop.env) == "token"


async def test_a_new_host_masks_a_stored_secret_from_its_first_call(desktop, boot, tmp_path):
    await boot().set("db", "plumtree-orchard", desktop.env)
    async with Host(tmp_path / "home") as host:
        await host.tools(cwd=tmp_path)
        assert not host.core.vault.held
        caller = Caller("client", "test", None, desktop.env)
        await refused(
            host.core.executor.call(Call("absent", {"say": "plumtree-orchard"}, caller)), "unknown_tool"
        )
        assert host.core.ledger.db.execute("SELECT preview FROM ledger WHERE kind = 'intent'").get == (
            '{"say":"[REDACTED]"}'
        )


async def test_a_silent_keyring_is_waited_for_once_and_an_empty_one_never(boot, no_bus, monkeypatch):
    asked, answer = [], asyncio.Event()

    async def exchange(buses, read=(), **_):
        if read:
            asked.append(read)
            await answer.wait()
        return keyring_backend.WorkerReply("", ["token"])

    monkeypatch.setattr(keyring_backend, "exchange", exchange)
    monkeypatch.setattr(vault_module, "LEARN_SECONDS", 0.05)
    await boot().hold_stored(no_bus)
    assert not asked
    await boot().set("a", "token", no_bus)
    await (vault := boot()).hold_stored(no_bus)
    with pytest.raises(StopIteration):  # It ends without ever being suspended.
        vault.hold_stored(no_bus).send(None)
    answer.set()
    assert (await vault.get("a", no_bus), len(asked)) == ("token", 1)


async def test_a_frozen_keyring_is_given_up_on(desktop, boot, monkeypatch):
    monkeypatch.setattr(keyring_backend, "ANSWER_SECONDS", 1)
    desktop.daemon.send_signal(signal.SIGSTOP)
    assert "did not answer" in await refused(boot().set("a", "token", desktop.env), "keyring_unavailable")


async def test_a_service_with_no_keyring_is_not_asked_to_make_one(session, boot):
    session.start_keyring(password=b"")
    assert "no default keyring" in await refused(boot().set("a", "token", session.env), "keyring_unavailable")


async def test_with_no_bus_nothing_is_stored_anywhere(boot, no_bus, tmp_path):
    await refused(boot().set("a", "token", no_bus), "keyring_unavailable")
    await refused(boot().get("a", no_bus), "unknown_secret")
    assert [path.name for path in tmp_path.rglob("*")] == ["home"]


async def test_a_secret_deleted_from_the_keyring_is_explained_and_removable(desktop, boot):
    await boot().set("a", "token", desktop.env)
    next(desktop.collection().get_all_items()).delete()
    assert "this keyring does not have it" in await refused(boot().get("a", desktop.env), "unknown_secret")
    await boot().remove("a", desktop.env)
    assert boot().names() == []


async def test_a_copied_home_reads_its_secrets_and_never_alters_the_originals(desktop, boot, tmp_path):
    for name in "ab":
        await boot().set(name, f"original-{name}", desktop.env)
    await refused(boot("unrelated").get("a", desktop.env), "unknown_secret")
    shutil.copytree(tmp_path / "home", tmp_path / "copy")
    copy = boot("copy")
    assert await copy.get("a", desktop.env) == "original-a"
    await copy.set("a", "copy-a", desktop.env)
    await copy.remove("b", desktop.env)
    assert await boot("copy").get("a", desktop.env) == "copy-a"
    original = boot()
    assert [await original.get(name, desktop.env) for name in "ab"] == ["original-a", "original-b"]


async def test_a_moved_home_leaves_nothing_behind_in_the_keyring(desktop, boot, tmp_path):
    for name in "ab":
        await boot().set(name, "old", desktop.env)
    (tmp_path / "home").rename(tmp_path / "moved")
    await boot("moved").set("a", "new", desktop.env)
    await boot("moved").remove("b", desktop.env)
    assert desktop.stored() == ["new"]


async def test_a_change_of_backend_is_explained_and_leaves_no_plain_copy(desktop, tmp_path):
    backend = "file"
    vault = Vault(Home(tmp_path), lambda: backend)
    await vault.set("a", "token", desktop.env)
    backend = "keyring"
    assert "is in the file vault" in await refused(vault.get("a", desktop.env), "unknown_secret")
    await vault.set("a", "token", desktop.env)
    assert "token" not in (tmp_path / "secrets.json").read_text()
