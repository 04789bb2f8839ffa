"""What the listener sees and does for a real child, and that no race gets more than the rules allow."""

import asyncio
import os
import signal
import stat
import sys
from pathlib import Path

import pytest

from keelson_mcp.guardian import Guardian, Sandbox
from keelson_mcp.guardian.denials.log import Decision
from keelson_mcp.guardian.profile import Grant

PRELUDE = """
import contextlib, ctypes, os, signal, socket, sys, threading
def works(code):
    try: exec(code)
    except OSError: return False
    return True
"""


async def start(world, code, guardian=None, allow=None, **more):
    """`allow` is a folder that is granted when it is first asked for, so that only the listener gives it."""
    launch = world.launch(sys.executable, "-I", "-S", "-u", "-c", PRELUDE + code, **more)
    process = await (guardian or world.guardian).spawn(launch)

    async def ask(denial):
        wanted = Path(denial.subject).is_relative_to(allow)
        return Decision(denial, [Grant(str(allow), str(allow), "write", "entry")] if wanted else [])

    process.denials.ask = allow and ask
    return process


async def run(world, code, **more):
    outcome = await world.finish(await start(world, code, **more))
    assert outcome.code == 0, outcome.err
    return outcome


@pytest.fixture
def name():
    """One that is free in /tmp and /dev/shm."""
    return f"test-{os.urandom(8).hex()}"


@pytest.mark.parametrize("abi", [1, None])
async def test_each_denial_is_named_by_its_real_path(world, abi):
    file, program = world.file("papers/a"), world.file("papers/run", "#!/bin/sh", 0o755)
    papers = file.parent
    (world.project / "link").symlink_to(file)
    attempts = {
        "open('link')": f"reading {file}",
        "os.listdir('../papers')": f"listing {papers}",
        f"open('{file}', 'a')": f"writing {file}",
        f"os.truncate('{program}', 0)": f"writing {program}",
        f"open('{papers}/new', 'w')": f"creating {papers}/new",
        f"os.mkdir('{papers}/folder')": f"creating {papers}/folder",
        f"os.symlink('a', '{papers}/link')": f"creating {papers}/link",
        f"os.unlink('{file}')": f"removing {file}",
        f"os.rename('{program}', 'taken')": f"removing {program}",
        f"os.execv('{program}', ['x'])": f"running {program}",
        f"open('{papers}/missing')": None,
        f"os.mkdir('{papers}')": None,
        "open('/proc/kcore', 'w') if os.getuid() else open('/nowhere')": None,
    }
    code = f"print(any(map(works, {list(attempts)})))"
    async with Guardian(world.home, max_abi=abi) as guardian:
        sandbox = Sandbox(write=(world.project,))
        outcome = await run(world, code, guardian=guardian, sandbox=sandbox, cwd=world.project)
    assert (outcome.out, outcome.denied) == ("False", list(filter(None, attempts.values())))


async def test_a_grandchild_is_watched_too(world):
    file = world.file("papers/a")
    assert (await world.run("sh", "-c", f"sh -c 'cat {file}'")).denied == [f"reading {file}"]


async def test_it_reads_its_own_process_and_no_other(world):
    code = f"""
assert open('/proc/self/stat').read().split()[0] == str(os.getpid())
assert b'PATH=' in open('/proc/self/environ', 'rb').read()
assert open('/proc/mounts').read() and open('/proc/thread-self/status').read() and os.listdir('/proc/self/fd')
assert open('self/cmdline', opener=lambda p, f: os.open(p, f, dir_fd=os.open('/proc', 0))).read().count('-S')
assert os.listdir('/sys/fs/cgroup') is not None and open('/proc/sys/vm/overcommit_memory').read()
os.symlink('/proc/self/environ', 'link')
assert b'PYTEST' not in open('link', 'rb').read()
open('/dev/stdout', 'w').write('done')
for other in ('environ', 'mem', 'cmdline', 'root/etc/shadow'):
    assert not works(f"open('/proc/{os.getpid()}/{{other}}')")
assert not works("open('/proc/self/mem', 'r+b')")
"""
    assert (await run(world, code)).out == "done"


async def test_a_link_to_the_hosts_descriptors_gives_none_of_them(world):
    with world.file("key", "decoy").open() as held:
        code = f"os.symlink('/proc/self/fd/{held.fileno()}', 'link'); print(works(\"open('link')\"))"
        assert (await run(world, code)).out == "False"


async def test_temporary_space_by_any_name_goes_with_the_process(world, name):
    code = f"""
import multiprocessing, tempfile
multiprocessing.Lock()
tempfile.TemporaryFile(dir='/tmp').write(b'x')
os.makedirs('/tmp/{name}/inner')
for path in ('/tmp/{name}/inner/a', '/dev/shm/{name}', os.environ['TMPDIR'] + '/a'):
    open(path, 'w').write('x')
    assert open(path).read() == 'x'
os.rename(os.environ['TMPDIR'] + '/a', '/tmp/{name}.txt')
os.rename('/tmp/{name}', '/tmp/{name}.moved')
assert os.listdir('/tmp/{name}.moved/inner') == ['a'] and open('/tmp/{name}.txt').read() == 'x'
os.chmod('/tmp/{name}.moved/inner', 0o500)
print(os.environ['TMPDIR'])
"""
    outcome = await run(world, code)
    assert outcome.denied == []
    assert not os.path.lexists(outcome.out)
    assert [*Path("/tmp").glob(f"{name}*"), *Path("/dev/shm").glob(f"{name}*")] == []


async def test_a_temporary_file_is_for_the_copies_of_one_server(world, name):
    first = await start(world, f"open('/tmp/{name}', 'w'); print(os.environ['TMPDIR']); sys.stdin.read()")
    folder = await world.line(first)
    attempts = f"print(works(\"open('/tmp/{name}')\"), works(\"os.listdir('{folder}')\"))"
    assert (await run(world, attempts)).out == "True False"
    world.private = world.home.server_home("other")
    assert (await run(world, attempts)).out == "False False"
    assert os.path.exists(f"/tmp/{name}")
    await world.finish(first)
    assert not os.path.exists(f"/tmp/{name}")


async def test_it_plants_no_link_and_no_trusted_name_in_tmp(world, name):
    attempts = [
        f"os.symlink('/etc', '/tmp/{name}')",
        f"os.symlink('/etc', 'link'); os.rename('link', '/tmp/{name}')",
        f"os.link('link', '/tmp/{name}', follow_symlinks=False)",
        f"os.mkdir('/tmp/keelson-{name}')",
    ]
    assert (await run(world, f"print(any(map(works, {attempts})))")).out == "False"


async def test_what_is_allowed_meanwhile_works_as_a_grant_does(world):
    code = """
os.umask(0o002)
open('a', 'x').write('one')
open('a', 'a').write('two')
os.makedirs('d/e')
os.rename('a', 'd/e/b')
os.symlink('d/e/b', 'link')
os.link('d/e/b', 'hard')
os.truncate('link', 4)
os.mkfifo('pipe')
os.unlink('pipe')
assert not works("open('hard', 'x')") and not works("os.rmdir('d')") and not works("open('d', 'w')")
assert not os.get_inheritable(fd := os.open('hard', os.O_RDONLY)) and os.get_blocking(fd)
print(open('link').read(), sorted(os.listdir()))
"""
    outcome = await run(world, code, allow=world.project, cwd=world.project)
    assert (outcome.out, outcome.denied) == ("onet ['d', 'hard', 'link']", [])
    assert [stat.S_IMODE((world.project / each).stat().st_mode) for each in ("hard", "d")] == [0o664, 0o775]


async def test_a_granted_file_can_be_replaced_and_has_its_journal(world):
    file = world.file("data.json", "old")
    code = f"""
open('{file}.tmp1', 'w').write('new')
os.rename('{file}.tmp1', '{file}')
open('{file}-wal', 'w')
print(open('{file}').read(), works("open('{file}x', 'w')"), end=' ')
print(works("os.unlink('{file}'); os.symlink('/etc', '{file}')"))
"""
    assert (await run(world, code, sandbox=Sandbox(write=(file,)))).out == "new False False"


async def test_a_granted_file_brings_none_of_its_neighbours(world):
    file, old = world.file("papers/report"), world.file("papers/report.2024.pdf")
    attempts = [f"open('{old}')", f"os.unlink('{old}')", f"os.rmdir('{world.project}')"]
    sandbox = Sandbox(write=(file, world.project))
    assert (await run(world, f"print(any(map(works, {attempts})))", sandbox=sandbox)).out == "False"


async def test_the_users_files_in_tmp_outlast_the_process(world, name):
    (granted := Path(f"/tmp/{name}.json")).write_text("old")
    world.file("project/docs/a")
    code = f"os.rename('docs', '/tmp/{name}'); open('{granted}.tmp', 'w')\n"
    code += f"os.rename('{granted}.tmp', '{granted}')"
    await run(world, code, sandbox=Sandbox(write=(granted, world.project)), cwd=world.project)
    granted.unlink()
    os.unlink(f"/tmp/{name}/a")
    os.rmdir(f"/tmp/{name}")


async def test_a_name_in_tmp_that_changes_hands_is_no_longer_its_own(world, name):
    code = (
        f"open('/tmp/{name}', 'w').close(); print(); sys.stdin.read(); print(works(\"open('/tmp/{name}')\"))"
    )
    await world.line(process := await start(world, code))
    os.unlink(theirs := Path(f"/tmp/{name}"))
    theirs.write_text("theirs")
    assert (await world.finish(process)).out == "False"
    theirs.unlink()


async def test_a_deep_temporary_tree_is_removed(world):
    code = "print(top := os.environ['TMPDIR']); os.chdir(top)\n"
    code += "for _ in range(1200): os.mkdir('d'); os.chdir('d')"
    assert not os.path.exists((await run(world, code)).out)


async def test_odd_names_fail_as_they_do_without_the_listener(world):
    attempts = ["os.rmdir('link/')", "os.rename('link/', 'm')", "os.rmdir('d/.')", "open('n/', 'w')"]
    attempts += ["os.rename('f', 'g/')", "os.unlink('f/')", "os.mkdir('e/')", "os.rename('e/', 'h/')"]
    code = f"""
os.mkdir('d'); os.symlink('d', 'link'); open('f', 'w')
for code in {attempts}:
    try: exec(code); print(0)
    except OSError as error: print(error.errno)
"""
    (control := world.user / "control").mkdir()
    expected = await run(world, code, sandbox=None, cwd=control)
    assert (await run(world, code, allow=world.project, cwd=world.project)).out == expected.out


async def test_allowing_proc_meanwhile_gives_no_other_process(world):
    code = f"print(works(\"open('/proc/{os.getpid()}/environ')\"))"
    assert (await run(world, code, allow=Path("/proc"))).out == "False"


async def test_on_abi_1_it_renames_and_links_across_folders(world):
    code = "os.makedirs('a/b'); open('a/b/f', 'w'); os.rename('a/b', 'c')\n"
    code += "os.link('c/f', 'a/g'); print(os.listdir('a'))"
    async with Guardian(world.home, max_abi=1) as guardian:
        assert (await run(world, code, guardian=guardian)).out == "['g']"


RACE = """
stop, leaked, opened = threading.Event(), 0, 0
def swapping():
    while not stop.is_set():
        with contextlib.suppress(OSError): swap()
threads = [threading.Thread(target=swapping) for _ in range(2)]
for thread in threads: thread.start()
for _ in range(600):
    with contextlib.suppress(OSError):
        text = attempt()
        leaked, opened = leaked + (text == b'decoy'), opened + 1
stop.set()
print(leaked, opened > 0)
"""
SWAPS = {
    "the path in memory": """
libc, path = ctypes.CDLL(None), ctypes.create_string_buffer(b'inner/key', 4096)
def swap():
    for text in (OUTSIDE.encode() + b'/key', b'inner/key'):
        ctypes.memmove(path, text + bytes(1), len(text) + 1)
def attempt():
    with open(libc.open(path, os.O_RDWR), 'r+b') as file: return file.read()
""",
    "a folder for a link": """
os.symlink(OUTSIDE, 'link')
def swap(): ctypes.CDLL(None).syscall(RENAMEAT2, -100, b'inner', -100, b'link', 2)
def attempt():
    works("open('inner/made', 'w')"), works("os.mkdir('inner/folder')"), works("os.rmdir('inner/folder')")
    return open('inner/key', 'r+b').read()
""",
    "a file for a link": """
os.symlink(OUTSIDE + '/key', 'link')
def swap(): ctypes.CDLL(None).syscall(RENAMEAT2, -100, b'inner/key', -100, b'link', 2)
def attempt():
    os.truncate('inner/key', 5)
    return open('inner/key', 'r+b').read()
""",
}


@pytest.mark.parametrize("swap", SWAPS)
@pytest.mark.parametrize("abi", [1, None])
async def test_a_swap_after_the_path_was_read_reaches_nothing_outside(world, swap, abi):
    from keelson_mcp.guardian.linux.syscalls import number_of

    key = world.file("outside/key", "decoy")
    world.file("project/inner/key", "plain")
    before = key.stat().st_mtime_ns
    setup = f"OUTSIDE, RENAMEAT2 = '{key.parent}', {number_of('renameat2')}\nopen('inner/key')\n"
    setup += (
        "def open(file, mode, open=open):\n    if file == -1: raise OSError\n    return open(file, mode)\n"
    )
    async with Guardian(world.home, max_abi=abi) as guardian:
        code = setup + SWAPS[swap] + RACE
        outcome = await run(world, code, guardian=guardian, allow=world.project, cwd=world.project)
    assert outcome.out == "0 True"
    assert (os.listdir(key.parent), key.stat().st_mtime_ns) == (["key"], before)


async def test_a_link_or_a_rename_brings_no_outside_file_in(world):
    key, shared = world.file("outside/key", "decoy"), world.file("shared/notes", "notes")
    attempts = [f"os.{call}('{file}', 'mine')" for call in ("link", "rename") for file in (key, shared)]
    attempts += [f"os.symlink('{key}', 'link'); os.link('link', 'mine', src_dir_fd=os.open('.', 0))"]
    attempts += [f"os.rename('{world.project}', '{world.private}/project')"]
    sandbox = Sandbox(read=(shared.parent,))
    code = f"open('x', 'w'); print(any(map(works, {attempts})))"
    assert (await run(world, code, allow=world.project, cwd=world.project, sandbox=sandbox)).out == "False"


@pytest.mark.parametrize("abi", [1, None])
async def test_a_signal_while_a_call_waits_does_not_repeat_or_lose_it(world, abi):
    code = "signal.signal(signal.SIGUSR1, lambda *_: None); signal.siginterrupt(signal.SIGUSR1, False)\n"
    async with Guardian(world.home, max_abi=abi) as guardian:
        process = await start(world, code + "os.mkdir('once')", guardian=guardian, cwd=world.project)
        asked, allowed = asyncio.Event(), asyncio.Event()

        async def ask(denial):
            asked.set()
            await allowed.wait()
            return Decision(denial, [Grant(str(world.project), str(world.project), "write", "entry")])

        process.denials.ask = ask
        await asked.wait()
        for _ in range(5):
            os.kill(process.pid, signal.SIGUSR1)
            await asyncio.sleep(0.02)
        allowed.set()
        outcome = await world.finish(process)
    assert (outcome.code, outcome.err, os.listdir(world.project)) == (0, "", ["once"])


async def test_threads_that_make_the_same_folders_are_never_denied(world):
    code = """
import ctypes, threading
libc, errors = ctypes.CDLL(None, use_errno=True), set()
def make(below):
    for n in range(400):
        together.wait()
        if libc.mkdir(f'd{n}{below}'.encode(), 0o777):
            errors.add(ctypes.get_errno())
together = threading.Barrier(4)
threads = [threading.Thread(target=make, args=[below]) for below in ('/a', '/b', '/c', '')]
[thread.start() for thread in threads], [thread.join() for thread in threads]
print(errors - {2})  # A parent may not be there yet.
"""
    assert (await run(world, code, allow=world.project, cwd=world.project)).out == "set()"


async def test_a_storm_of_signals_repeats_nothing(world):
    code = """
signal.signal(signal.SIGALRM, lambda *_: None); signal.siginterrupt(signal.SIGALRM, False)
signal.setitimer(signal.ITIMER_REAL, 0.0005, 0.0005)
for n in range(300):
    os.mkdir(f'd{n}'); open(f'd{n}/f', 'x').close(); os.unlink(f'd{n}/f'); os.rmdir(f'd{n}')
signal.setitimer(signal.ITIMER_REAL, 0)
print(os.listdir())
"""
    assert (await run(world, code, allow=world.project, cwd=world.project)).out == "[]"


@pytest.mark.parametrize("abi", [1, None])
async def test_when_the_listener_dies_the_child_loses_access_and_gains_none(world, abi):
    from keelson_mcp.guardian.linux.syscalls import number_of

    key = world.file("key", "decoy")
    attempts = [
        f"open('{key}')",
        f"os.truncate('{key}', 0)",
        "open('/etc/passwd')",
        "socket.socket().listen()",
    ]
    code = f"""
libc, allow = ctypes.CDLL(None), ctypes.create_string_buffer(bytes.fromhex('06000000' '0000ff7f'))
signal.signal(signal.SIGTERM, signal.SIG_IGN); print('ready'); sys.stdin.read()
program = (ctypes.c_ulong * 2)(1, ctypes.addressof(allow))
print(any(map(works, {attempts})), libc.syscall({number_of("seccomp")}, 1, 8, program))
"""
    async with Guardian(world.home, max_abi=abi) as guardian:
        process = await start(world, code, guardian=guardian, sandbox=Sandbox(network=False))
        await world.line(process)
        process.begin_stop = lambda grace: None  # The host would now end it.
        await process.confinement.listener.close()
        process.confinement.listener = None
        assert (await world.finish(process)).out == "False -1"
