"""Each denial, beside an unconfined control, on this kernel and on imitations of older ones."""

import dataclasses
import json
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from keelson_mcp import Refusal
from keelson_mcp.guardian import Guardian, Sandbox
from keelson_mcp.guardian.linux.kernel import syscall_filter

ABIS = [1, 2, 3, 4, 6, 9, None]
PROBE = """
import json, os, resource, sys
from socket import *

def attempt(code):
    try:
        exec(code)
    except PermissionError:
        return False
    return True

print(json.dumps({name: attempt(code) for name, code in json.loads(sys.argv[1]).items()}))
"""


async def allowed(world, attempts, abi=None, **more):
    async with Guardian(world.home, max_abi=abi) as guardian:
        argv = sys.executable, "-I", "-S", "-c", PROBE, json.dumps(attempts)
        outcome = await world.run(*argv, guardian=guardian, **more)
    assert outcome.code == 0, outcome.err
    return {name for name, worked in json.loads(outcome.out).items() if worked}


@pytest.fixture
def bystander():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, start_new_session=True) as process:
        yield process.pid


@pytest.mark.parametrize("abi", ABIS)
async def test_files(world, abi, bystander):
    key, shared = world.file("key", "decoy"), world.file("shared/notes", "notes")
    granted = {
        "read a grant": f"open('{shared}').read()",
        "write a grant": f"open('{world.project}/x', 'w')",
        "write at home": f"open('{world.private}/x', 'w')",
        "write null": "open('/dev/null', 'w')",
    }
    denied = {
        "read": f"open('{key}').read()",
        "append": f"open('{key}', 'a')",
        "truncate": f"os.truncate('{key}', 0)",
        "truncate on open": f"os.open('{shared}', os.O_RDONLY | os.O_TRUNC)",
        "write a read grant": f"open('{shared}', 'a')",
        "create": f"open('{world.user}/new', 'w')",
        "list the keelson home": f"os.listdir('{world.home.root}')",
        "another's environment": f"open('/proc/{bystander}/environ').read()",
        "another's limits": f"resource.prlimit({bystander}, resource.RLIMIT_CORE, (0, 0))",
    }
    sandbox = Sandbox(read=(shared.parent,), write=(world.project,))
    assert await allowed(world, granted | denied, abi, sandbox=sandbox) == set(granted)
    assert (key.read_text(), shared.read_text()) == ("decoy", "notes")
    assert await allowed(world, granted | denied, abi, sandbox=None) == {*granted, *denied}


@pytest.mark.parametrize("abi", ABIS)
async def test_unix_sockets_even_in_a_writable_folder(world, abi, monkeypatch):
    monkeypatch.chdir(world.project)  # A socket's path must be short.
    abstract = f"\0keelson-test-{os.urandom(8).hex()}"
    with (
        socket.create_server("stream", family=socket.AF_UNIX),
        socket.create_server(abstract, family=socket.AF_UNIX),
        socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as datagram,
    ):
        datagram.bind("datagram")
        attempts = {
            "path": "socket(AF_UNIX).connect('stream')",
            "abstract": f"socket(AF_UNIX).connect({abstract!r})",
            "datagram": "socketpair(AF_UNIX, SOCK_DGRAM)[0].sendto(b'x', 'datagram')",
            "pair": "socketpair()",
        }
        sandbox = Sandbox(write=(world.project,))
        assert await allowed(world, attempts, abi, sandbox=sandbox, cwd=world.project) == {"pair"}
        assert await allowed(world, attempts, abi, sandbox=None, cwd=world.project) == set(attempts)


@pytest.mark.parametrize("abi", ABIS)
@pytest.mark.parametrize("network", [True, False])
@pytest.mark.parametrize("folder", ["os.environ['TMPDIR']", "'/tmp'"])
async def test_a_child_has_unix_sockets_of_its_own(world, abi, network, folder):
    talk = f"""
path = {folder} + '/' + os.urandom(8).hex()
server, client = create_server(path, family=AF_UNIX), socket(AF_UNIX)
client.connect(path)
server.accept()[0].send(b'x')
assert (client.recv(1), server.getsockname()) == (b'x', path)
"""
    assert await allowed(world, {"own": talk}, abi, sandbox=Sandbox(network=network)) == {"own"}


@pytest.mark.parametrize("abi", ABIS)
async def test_network(world, abi):
    with socket.create_server(("127.0.0.1", 0)) as tcp, socket.socket(type=socket.SOCK_DGRAM) as udp:
        udp.bind(("127.0.0.1", 0))
        attempts = {
            "tcp": f"socket().connect({tcp.getsockname()})",
            "udp": f"socket(type=SOCK_DGRAM).sendto(b'x', {udp.getsockname()})",
            "listen": "create_server(('127.0.0.1', 0))",
        }
        assert await allowed(world, attempts, abi, sandbox=Sandbox(network=False)) == set()
        assert await allowed(world, attempts, abi) == set(attempts)


@pytest.mark.parametrize("abi", [1, 5, 6, None])
async def test_signals_reach_only_its_own_processes(world, abi, bystander):
    child = "import subprocess; p = subprocess.Popen(['sleep', '60'], start_new_session=True)"
    own = {
        "self": "os.kill(os.getpid(), 0); os.kill(0, 0)",
        "thread": "import signal; signal.raise_signal(signal.SIGWINCH)",
        "child": f"{child}; p.kill(); assert p.wait() == -9",
        "group": f"{child}; os.killpg(p.pid, 9); assert p.wait() == -9",
    }
    attempts = own | {"outsider": f"os.kill({bystander}, 0)", "outside group": f"os.killpg({bystander}, 0)"}
    async with Guardian(world.home, max_abi=abi) as guardian:
        enforcement = (await guardian.plan(world.launch("true"))).enforcement
    assert enforcement.signals
    assert await allowed(world, attempts, abi) == set(own)
    assert await allowed(world, attempts, abi, sandbox=None) == set(attempts)


async def test_on_older_kernels_an_outsider_cannot_be_made_a_descriptors_owner(world, bystander):
    owner = "import fcntl, struct; s = socket(); fcntl."
    attempts = {
        "self": f"{owner}fcntl(s, fcntl.F_SETOWN, os.getpid())",
        "F_SETOWN": f"{owner}fcntl(s, fcntl.F_SETOWN, {bystander})",
        "F_SETOWN_EX": f"{owner}fcntl(s, 15, struct.pack('ii', 1, {bystander}))",
        "FIOSETOWN": f"{owner}ioctl(s, 0x8901, struct.pack('i', {bystander}))",
    }
    assert await allowed(world, attempts, 5) == {"self"}
    assert await allowed(world, attempts, 5, sandbox=None) == set(attempts)


async def test_even_root_keeps_no_capability(world):
    outcome = await world.run("cat", "/proc/self/status", sandbox=Sandbox(read=(Path("/proc"),)))
    status = dict(line.split(":\t", 1) for line in outcome.out.splitlines() if ":\t" in line)
    assert (int(status["CapPrm"], 16), status["NoNewPrivs"], status["Seccomp"]) == (0, "1", "2")


async def test_below_the_floor_a_child_is_refused_unless_the_machine_allows_it(world):
    async with Guardian(world.home, max_abi=0) as guardian:
        assert "no Landlock" in (await guardian.kernel()).lacks
        with pytest.raises(Refusal, match="unconfined = true"):
            await guardian.spawn(world.launch("true"))
        process = await guardian.spawn(world.launch("true", allow_unconfined=True))
        assert not process.enforcement.confined
        assert (await world.finish(process)).code == 0
    assert (await world.guardian.plan(world.launch("true", allow_unconfined=True))).enforcement.confined


async def test_enforcement_is_json(world):
    plan = await world.guardian.plan(world.launch("true", sandbox=Sandbox((world.project,), network=False)))
    report = json.loads(json.dumps(dataclasses.asdict(plan.enforcement)))
    assert report["read"] == [str(world.project)]
    assert report["write"] == [str(world.private)]
    assert report["network"] is True


AS_A_USER = """
import asyncio, os, tempfile
from pathlib import Path
from keelson_mcp.guardian import Guardian, Launch, Sandbox
from keelson_mcp.settings.home import Home

async def main(root):
    (root / "key").write_text("decoy")
    async with Guardian(home := Home.at(root / "home")) as guardian:
        for sandbox in (Sandbox(), None):
            argv = "sh", "-c", f"setsid sleep 60 & echo $!; cat {root}/key"
            process = await guardian.spawn(Launch(argv, None, {}, home.server_home("a"), sandbox, {}))
            sleeper = int(os.read(process.stdout, 99).split()[0])
            print(await process.wait(), os.path.exists(f"/proc/{sleeper}"))

with tempfile.TemporaryDirectory(dir="/tmp") as root:
    asyncio.run(main(Path(root)))
"""


@pytest.mark.slow
@pytest.mark.skipif(os.getuid() != 0, reason="every other test already runs as an ordinary user")
def test_as_an_ordinary_user():
    """It runs on copies of the packages that it loads, since that user may not reach this checkout."""
    probe = "import keelson_mcp.guardian, keelson_mcp.settings.home, landlockpy, pyseccomp, sys; "
    probe += "print(*(getattr(m, '__file__', '') for name, m in sys.modules.items() if '.' not in name))"
    loaded = map(Path, subprocess.check_output([sys.executable, "-c", probe], text=True).split())
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        os.chmod(folder, 0o755)
        for file in loaded:
            if "site-packages" in file.parts or file.parent.name == "keelson_mcp":
                subprocess.run(
                    ["cp", "-r", file.parent if file.stem == "__init__" else file, folder], check=True
                )
        nobody = {"user": 65534, "group": 65534, "extra_groups": [], "env": {"PYTHONPATH": folder}}
        command = ["/usr/bin/python3", "-c", AS_A_USER]
        result = subprocess.run(command, capture_output=True, text=True, cwd=folder, **nobody)
    assert result.stdout.splitlines() == ["1 False", "0 False"], result.stderr


@pytest.mark.parametrize("abi", [4, 8, None])
async def test_unix_sockets_on_request_fit_in_tmpdir_and_their_cost_is_reported(world, abi):
    own = "p = os.environ['TMPDIR'] + '/' + 'x' * 45; s = socket(AF_UNIX, SOCK_DGRAM); s.bind(p)"
    sandbox = Sandbox(unix_sockets=True)
    assert await allowed(world, {"own": f"{own}; s.connect(p)"}, abi, sandbox=sandbox)
    async with Guardian(world.home, max_abi=abi) as guardian:
        plan = await guardian.plan(world.launch("true", sandbox=sandbox))
    assert plan.enforcement.unix_sockets == (plan.enforcement.abi >= 9)


def test_the_filter_is_built_by_a_python_without_memfd_create(monkeypatch):
    whole = syscall_filter(1, network=True, by_port=True)
    monkeypatch.delattr("os.memfd_create", raising=False)
    assert syscall_filter.__wrapped__(1, network=True, by_port=True) == whole != b""
