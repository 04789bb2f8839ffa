"""Real servers do real work with no more than `add` proposes, and give what an unconfined control gives."""

import base64
import json
import re
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.support import ROOT
from tests.support.programs import npm_program, program
from tests.support.wire import Wire, text_of

NPM = json.loads((ROOT / "tests/package.json").read_text())["dependencies"]
PYPI = {"mcp-server-git": "2026.10.19", "mcp-server-time": "2026.10.19", "mcp-server-fetch": "2026.10.24"}
MEMORY = "@modelcontextprotocol/server-memory"
BARE_PATH = "/usr/bin:/bin"
PAGE = b"""<!doctype html><title>Tides</title><nav><a href="/">Home</a></nav><article><h1>Tide table</h1>
<p>High water at Dover is at noon, and low water follows some six hours later, as it does every day.</p>
<button onclick="this.textContent = 'Moored'">Moor</button></article>"""


@pytest.fixture
def keelson(keelson):
    return keelson.with_registries()


@pytest.fixture
def control(keelson):
    """Starts a server as an agent would without keelson."""

    def start(*command, cwd=keelson.project, **env):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        process = subprocess.Popen(list(map(str, command)), cwd=cwd, env=keelson.env | env, **pipes)
        keelson.wires.append(Wire(process))
        return keelson.wires[-1].initialize()

    return start


@pytest.fixture(scope="session")
def venv(tmp_path_factory):
    """The `bin` folder of the PyPI servers."""
    folder, uv = tmp_path_factory.mktemp("pypi"), program("uv")
    subprocess.run([uv, "venv", "-q", "--python", sys.executable, folder], check=True)
    pins = [f"{name}=={version}" for name, version in PYPI.items()]
    subprocess.run([uv, "pip", "install", "-q", "--link-mode=copy", "--python", folder, *pins], check=True)
    return folder / "bin"


@pytest.fixture
def site():
    class Page(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Type", "text/html")
            self.end_headers()
            self.wfile.write(PAGE if self.path == "/" else b"")

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Page) as server:
        threading.Thread(target=server.serve_forever, args=[0.05]).start()
        yield f"http://127.0.0.1:{server.server_port}/"
        server.shutdown()


def add(keelson, *command, **options):
    assert keelson.data("add", "real", "--", *command, **options)["sandbox"] is not False


def agent(keelson, **options):
    """A client that passes next to no PATH, and sees the server under its own names."""
    return keelson.connect("--only", "real", PATH=BARE_PATH, **options)


def files(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("first", ["./docs", "."])
def test_filesystem(keelson, control, first):
    work, notes = keelson.project / first, keelson.user_home / "my notes"

    def session(client):
        replies = [
            client.call("list_allowed_directories"),
            client.call("create_directory", path=f"{work}/a/b"),
            client.call("write_file", path=f"{notes}/tides.txt", content="high wäter\n"),
            client.call(
                "edit_file", path=f"{notes}/tides.txt", edits=[{"oldText": "high", "newText": "low"}]
            ),
            client.call("move_file", source=f"{notes}/tides.txt", destination=f"{work}/a/b/tides.txt"),
            client.call("search_files", path=str(work), pattern="**/*.txt"),
        ]
        left = files(work)
        shutil.rmtree(work / "a")
        return replies, left

    notes.mkdir()
    work.mkdir(exist_ok=True)
    expected = session(control(npm_program("mcp-server-filesystem"), first, notes))
    assert expected[1] == {"a/b/tides.txt": "low wäter\n".encode()}
    add(keelson, npm_program("mcp-server-filesystem"), first, notes)
    assert session(agent(keelson)) == expected
    with_roots = keelson.spawn("--only", "real")
    with_roots.answer = lambda request: {"roots": [{"uri": keelson.root.as_uri()}]}
    assert session(with_roots.initialize(capabilities={"roots": {}})) == expected


def entity(name):
    return {"entities": [{"name": name, "entityType": "port", "observations": [f"about {name}"]}]}


def remembered(client):
    return sorted(client.data("read_graph")["entities"], key=lambda found: found["name"])


@pytest.mark.slow
def test_memory_keeps_what_npx_held_and_every_concurrent_write(keelson, control):
    npx = (program("npx"), "-y", f"{MEMORY}@{NPM[MEMORY]}")
    before = control(*npx)
    before.call("create_entities", **entity("old"))
    add(keelson, "npx", *npx[1:])

    (elsewhere := keelson.root / "elsewhere").mkdir()
    clients = [agent(keelson), keelson.connect("--only", "real", cwd=elsewhere)]
    names = [f"port {number}" for number in range(100)]
    calls = [(c, c.start("create_entities", **entity(n))) for c, n in zip(clients * 50, names, strict=True)]
    assert not any(client.reply(id)["result"].get("isError") for client, id in calls)

    for name in names:
        before.call("create_entities", **entity(name))
    keelson.data("update", "real")
    assert len(remembered(before)) == 101
    assert remembered(agent(keelson)) == remembered(before)


@pytest.mark.slow
def test_playwright(keelson, control, site):
    def session(client):
        client.call("browser_navigate", url=site)
        button = re.search(r'button "Moor" \[ref=(\w+)\]', client.call("browser_snapshot"))[1]
        client.call("browser_click", element="the button", target=button)
        snapshot = client.call("browser_snapshot")
        shot = client.result("browser_take_screenshot", type="png")
        assert not shot.get("isError"), text_of(shot)
        image = next(base64.b64decode(part["data"]) for part in shot["content"] if part["type"] == "image")
        link = re.search(r"\]\((.+\.png)\)", text_of(shot))[1]
        saved = (keelson.project / link).read_bytes()
        assert "Moored" in snapshot and saved.startswith(b"\x89PNG")
        return snapshot, image, saved

    server = npm_program("playwright-mcp")
    expected = session(
        control(server, "--no-sandbox", "--isolated", "--executable-path", program("chromium"))
    )
    id = "a-name-that-makes-its-tmpdir-too-long"
    assert len(f"{keelson.home}/servers/{id}/tmp") > 62
    keelson.data("add", id, "--", server)
    first, second = (keelson.connect("--only", id, PATH=BARE_PATH) for _ in range(2))
    assert session(first) == expected
    assert "Tides" in second.call("browser_navigate", url=site)


@pytest.mark.parametrize("how", ["project", "worktree", "named worktree"])
@pytest.mark.slow
def test_git(keelson, control, venv, how):
    def git(*args, cwd=keelson.project):
        return subprocess.check_output(["git", *args], cwd=cwd, env=keelson.env, text=True)

    def session(client):
        (checkout / "tides.txt").write_text("noon\n")
        (checkout / ".env.local").write_text("KEY=1\n")
        status = client.call("git_status", repo_path=str(checkout))
        client.call("git_add", repo_path=str(checkout), files=["."])
        client.call("git_commit", repo_path=str(checkout), message="Add the tides")
        commit = git("show", "--name-only", "--format=%an <%ae> %cn <%ce> %T %s", cwd=checkout)
        git("reset", "-q", "--hard", "HEAD~", cwd=checkout)
        return status, commit

    (keelson.user_home / "ignored").write_text(".env.local\n")
    settings = {"user.name": "Test Üser", "user.email": "test@example.test", "core.excludesFile": "~/ignored"}
    for key, value in settings.items():
        git("config", "--global", key, value)
    git("init", "-q", "-b", "main")
    git("commit", "-q", "--allow-empty", "-m", "Begin")
    checkout = keelson.project if how == "project" else keelson.root / "linked"
    if how != "project":
        git("worktree", "add", "-q", checkout)

    command = [venv / "mcp-server-git", *(["--repository", checkout] if how == "named worktree" else [])]
    expected = session(control(*command, cwd=checkout))
    assert expected[1].startswith("Test Üser <test@") and expected[1].endswith("tides\n\ntides.txt\n")
    add(keelson, *command, cwd=keelson.user_home)
    assert session(agent(keelson, cwd=keelson.user_home if how == "named worktree" else checkout)) == expected


@pytest.mark.slow
def test_time(keelson, control, venv):
    def session(client):
        zones = {"source_timezone": "Asia/Tokyo", "target_timezone": "Asia/Kathmandu"}
        converted = client.data("convert_time", time="16:30", **zones)
        # The local zone is named in the schemas.
        return [tool["inputSchema"] for tool in client.tools()], converted["target"]["datetime"][10:]

    keelson.env["TZ"] = "Europe/Lisbon"
    expected = session(control(venv / "python", "-m", "mcp_server_time"))
    assert "Europe/Lisbon" in str(expected[0]) and expected[1] == "T13:15:00+05:45"
    program("uvx")
    add(keelson, "uvx", f"mcp-server-time=={PYPI['mcp-server-time']}")
    assert session(agent(keelson)) == expected


@pytest.mark.slow
def test_fetch(keelson, control, venv, site):
    """The control comes last: it would install the page extractor, which the server must do confined."""
    program("npm"), program("uvx")
    pinned = f"mcp-server-fetch=={PYPI['mcp-server-fetch']}"
    pages = []
    for id, command in {"installed": [venv / "mcp-server-fetch"], "fetched": ["uvx", pinned]}.items():
        keelson.data("add", id, "--", *command, "--allow-private-ips")
        pages.append(keelson.connect(PATH=BARE_PATH).call(f"mcp__{id}__fetch", url=site))
    expected = control(venv / "mcp-server-fetch", "--allow-private-ips").call("fetch", url=site)
    assert "High water at Dover" in expected
    assert pages == [expected, expected]
