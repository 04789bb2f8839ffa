import base64
import http.server
import os
import re
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.features.workflows.node_context import Failed
from tests.support import ROOT
from tests.support.workspaces import executable, workflow

TOKEN = "token-of-the-operator"
RECIPE = re.search(
    r"```toml\n(\[workflows\.named\.release\].*?)```",
    (ROOT / "docs/workflow-sandbox.md").read_text(),
    re.DOTALL,
)[1]


async def test_a_node_has_its_project_and_artifacts_and_no_more(bench):
    (bench.user / "diary").write_text("private")
    workspace = await bench.open()
    outside = f"cat {bench.user}/diary {bench.host.home.config}; touch {bench.user}/new"
    source = (
        f'{outside}; touch here "$ARTIFACTS_DIR/a" ~/b "$TMPDIR/c" && git config user.name; echo "[$API_KEY]"'
    )
    assert await bench.bash(source, workspace) == "Test\n[]\n"
    assert not (bench.user / "new").exists() and (workspace.artifacts / "a").exists()
    await workspace.close(True)
    assert (bench.project / "here").exists()


async def test_a_caller_with_no_project_gets_a_scratch_folder(bench):
    for cwd in (bench.user, Path("/")):
        workspace = await bench.open(cwd=cwd)
        assert await bench.bash(f"touch a; ls; ls -A {bench.user} || true", workspace) == "a\n"
        with pytest.raises(Refusal, match="needs a git repository"):
            await bench.open(workflow(requiresProject=True), cwd=cwd)


async def test_runs_share_caches_but_no_home(bench):
    await bench.bash('mkdir "$XDG_CACHE_HOME"; touch "$XDG_CACHE_HOME/kept" ~/lost')
    assert await bench.bash('ls "$XDG_CACHE_HOME"; ls ~') == "kept\n"


async def test_a_link_in_the_project_does_not_turn_the_path_into_a_grant(bench):
    executable(bench.user / "private/bin/tool", "#!/bin/sh\necho private")
    (bench.project / ".venv").symlink_to(bench.user / "private")
    bench.env["PATH"] += f":{bench.project}/.venv/bin:{bench.user}"
    assert await bench.bash(f"cat {bench.user}/private/bin/tool || echo denied") == "denied\n"


async def test_the_operator_widens_and_secrets_are_masked(bench):
    await bench.host.core.vault.set("key", TOKEN, {})
    (shared := bench.root / "shared").mkdir()
    bench.configure(
        '[workflows]\nenv = { A = "${secret:key}", B_KEY = "${env:API_KEY}" }\n'
        f'sandbox.write = ["{shared}"]'
    )
    with pytest.raises(Failed) as failure:
        await bench.bash(f"echo $A $B_KEY | tee {shared}/seen /dev/stderr; exit 1")
    assert (shared / "seen").read_text() == f"{TOKEN} the-callers-key\n"
    assert failure.value.output == f"{TOKEN} the-callers-key\n" and TOKEN not in str(failure.value)
    assert bench.reported == [("log", "[REDACTED] [REDACTED]")]


async def pin(bench, definition, config):
    """As the operator does: run it once, and copy the digest from the refusal."""
    bench.configure(config)
    with pytest.raises(Refusal) as refusal:
        await bench.open(definition)
    bench.configure(re.sub(r'sha256 = ".*?"', re.search(r'sha256 = "\w+"', refusal.value.remedy)[0], config))


async def test_a_grant_belongs_to_a_definition_not_to_its_name(bench):
    config = f'[workflows.named.try]\nsha256 = ""\nenv.A = "granted"\nprojects = ["{bench.project}"]'
    await pin(bench, workflow(), config)
    assert await bench.bash("echo $A", await bench.open(workflow())) == "granted\n"
    assert await bench.bash("echo $A", await bench.open(workflow(name="other"))) == "\n"
    assert await bench.bash("echo $A", await bench.open(workflow(), cwd=bench.user)) == "\n"
    for changed in (workflow({"id": "n", "bash": "env"}), workflow(files={"scripts/a.py": "new"})):
        with pytest.raises(Refusal, match="has changed"):
            await bench.open(changed)


@pytest.fixture
def forge(bench):
    """A git remote and an API on loopback, which want the token."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            basic = base64.b64encode(f"x-access-token:{TOKEN}".encode()).decode()
            path, _, query = self.path.partition("?")
            if self.headers.get("Authorization") not in (f"Basic {basic}", f"token {TOKEN}"):
                self.wfile.write(b"HTTP/1.0 401 No\r\nWWW-Authenticate: Basic\r\n\r\n")
            elif path.endswith("/user"):
                self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\nsigned in")
            else:
                env = bench.env | {"GIT_PROJECT_ROOT": str(bench.root), "GIT_HTTP_EXPORT_ALL": "1"}
                env |= {"REQUEST_METHOD": self.command, "PATH_INFO": path, "QUERY_STRING": query}
                env |= {"REMOTE_USER": "test", "CONTENT_TYPE": self.headers.get("Content-Type", "")}
                reply = subprocess.run(["git", "http-backend"], input=body, env=env, capture_output=True)
                self.wfile.write(b"HTTP/1.0 200 OK\r\n" + reply.stdout)

        do_POST = do_GET

    bench.git("init", "-q", "--bare", str(bench.root / "remote.git"))
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


async def test_the_recipe_for_git_push(bench, forge):
    bench.commit()
    bench.git("remote", "add", "origin", "git@github.com:remote.git")
    await bench.host.core.vault.set("github", TOKEN, {})
    with pytest.raises(Failed, match="could not read Username"):
        await bench.bash(f"git push {forge}/remote.git main")
    await pin(bench, workflow(name="release"), RECIPE.replace("https://github.com", forge))
    await bench.bash("git push origin main", await bench.open(workflow(name="release")))
    assert bench.git("rev-parse", "main", cwd=bench.root / "remote.git") == bench.git("rev-parse", "main")


@pytest.mark.skipif(not shutil.which("gh"), reason="gh is not installed")
async def test_the_recipe_for_gh(bench, forge):
    bench.env["PATH"] += f":{Path(shutil.which('gh')).parent}"
    await bench.host.core.vault.set("github", TOKEN, {})
    await pin(bench, workflow(name="release"), RECIPE)
    # gh sends GH_TOKEN over plain HTTP only to github.localhost, so the fake is a proxy for that name.
    source = f"HTTP_PROXY={forge} GH_HOST=github.localhost GH_TELEMETRY=0 forge api user"
    assert await bench.bash(source, await bench.open(workflow(name="release"))) == "signed in"


@pytest.mark.parametrize(
    ("program", "source"),
    [
        ("python3", "python3 -m venv --without-pip v && v/bin/python -c 'import ssl; print(42)'"),
        ("npm", """echo '{"scripts": {"a": "node -p 42"}}' >package.json; npm run -s a"""),
        (
            "cargo",
            """cargo init -q --name a && echo 'fn main() { println!("42") }' >src/main.rs && cargo run -q""",
        ),
        (
            "go",
            """go mod init a && echo 'package main; func main() { println(42) }' >a.go && go run . 2>&1""",
        ),
    ],
)
async def test_this_machines_toolchains_work(bench, program, source):
    if not shutil.which(program):
        pytest.skip(f"{program} is not installed")
    bench.env = {name: os.environ[name] for name in ("HOME", "PATH", "RUSTUP_HOME") if name in os.environ}
    assert await bench.bash(f"command -v {program}; {source}") == f"{shutil.which(program)}\n42\n"


async def test_toolchains_in_the_users_home_work(bench):
    venv, nvm = bench.user / ".local/pipx/venvs/tool", bench.user / ".nvm/versions/node/v1"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
    (next(venv.glob("lib/*/site-packages")) / "tool.py").write_text("print('python')")
    executable(venv / "bin/tool", f"#!{venv}/bin/python\nimport tool")
    executable(nvm / "lib/node_modules/cli/bin/cli", f"#!/bin/sh\ncat {nvm}/lib/node_modules/cli/data")
    (nvm / "lib/node_modules/cli/data").write_text("node\n")
    executable(nvm / "etc/npmrc", "a token")
    for link, target in (
        (bench.user / ".local/bin/tool", venv / "bin/tool"),
        (nvm / "bin/cli", "../lib/node_modules/cli/bin/cli"),
    ):
        link.parent.mkdir()
        link.symlink_to(target)
        bench.env["PATH"] += f":{link.parent}"
    assert await bench.bash(f"tool; cli; cat {nvm}/etc/npmrc || true") == "python\nnode\n"


@pytest.mark.parametrize(("caps", "answer"), [("exit 2", "github"), ("echo gitlab; exit", "gitlab")])
async def test_another_forge_gets_only_the_commands_that_are_meant_for_it(bench, caps, answer):
    script = f'#!/bin/sh\nif [ "$1" = caps ]; then {caps}; fi\necho "other $1"'
    executable(bench.project / "tools/forge", script)
    bench.env["PATH"] = f"{bench.project}/tools:{bench.env['PATH']}"
    assert await bench.bash("forge caps; forge build") == f"{answer}\nother build\n"
