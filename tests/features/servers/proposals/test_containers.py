"""`docker run` entries. The engine is a stand-in, which runs a fixture in place of an image."""

import json
import shlex
import socket
import sys
import tomllib

import pytest

from keelson_mcp.features.servers import page_views as board
from keelson_mcp.features.servers.proposals.proposed_grants import propose
from keelson_mcp.settings.home import Home
from tests.support.keelson import FIXTURES

ENGINE = f"""#!{sys.executable}
import json, os, sys
with open(os.environ["HOME"] + "/engine.json", "w") as seen:
    json.dump(dict(args=sys.argv[1:], env=dict(os.environ)), seen)
os.execv(sys.executable, [sys.executable, "-B", {str(FIXTURES / "fault_server.py")!r}, "box"])
"""


@pytest.fixture
def keelson(keelson):
    for folder in (keelson.root / "bin", keelson.project):
        folder.mkdir(exist_ok=True)
        for name in ("docker", "podman"):
            (folder / name).write_text(ENGINE)
            (folder / name).chmod(0o755)
    keelson.env["PATH"] = f"{keelson.root}/bin:{keelson.env['PATH']}"
    return keelson


@pytest.fixture
def proposed(keelson):
    def proposed(line, folder=keelson.project, **keys):
        line = line.replace("@H", str(keelson.user_home)).replace("@K", str(keelson.home))
        command, *args = shlex.split(line)
        where = {"id": "s", "folder": folder, "env": keelson.env, "home": Home.at(keelson.home)}
        return propose({"command": command, "args": args, **keys}, **where)

    return proposed


@pytest.mark.parametrize(
    "line",
    [
        "docker run -i --rm image",
        "podman --log-level=error container run -it --pull always -- image",
        "docker --context work -D run -ie A=--privileged --network host image",
        "docker run -i image --privileged -v /:/host . ~/x",
        "docker run -v data:/data -v /anonymous --mount type=volume,src=etc,dst=/etc image",
        "docker run -iv@H/notes:/notes --volume=${project}:/work -v ${home}:/data -v ./docs:/docs image",
        "docker run --mount type=bind,source=@H/notes,target=/root/.ssh -v /etc/localtime:/l:ro image",
        "docker run --privileged=false --cap-add NET_BIND_SERVICE --security-opt no-new-privileges image",
        "docker run -e KEY=${secret:key} image:${env:UNSET}",
    ],
)
def test_a_closed_container_is_the_sandbox(proposed, line):
    proposal = proposed(line)
    assert (proposal.problems, proposal.entry["sandbox"], proposal.starts_here) == ([], False, True)
    assert "confined by its container" in proposal.notes[0]
    assert proposal.entry["args"][-1] == line.split()[-1] and proposal.entry["startup_timeout"] == 600


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("--privileged", "--privileged"),
        ("--pid host", "--pid=host"),
        ("--ipc=host", "--ipc=host"),
        ("--cap-add=sys_admin", "--cap-add"),
        ("--cap-add ALL", "--cap-add"),
        ("--device /dev/sda", "--device"),
        ("--security-opt seccomp=unconfined", "--security-opt"),
        ("--volumes-from other", "--volumes-from"),
        ("--use-api-socket", "--use-api-socket"),
        ("--novel --privileged", "what --novel does"),
        ("-v /:/host:ro", "your home"),
        ("-itv@H:/h", "your home"),
        ("-v=@H/notes/../..:/h", "your home"),
        ("--volume ${env:HOME}:/h", "your home"),
        ("-v ${project}/..:/h", "your home"),
        ("--mount type=bind,src=@H,dst=/h,readonly", "your home"),
        ("""--mount 'type=bind,"Source=@H",dst=/h'""", "your home"),
        ("--mount type=glob,src=@H/.*,dst=/h", "your home"),
        ("--mount dst=/h,volume-opt=o=bind,volume-opt=device=/", "your home"),
        ("-v @K:/k:ro", "the keelson home"),
        ("-v @H/.config:/c:ro", "exposes credentials"),
        ("-v @H/.aws:/root/.aws", "`:ro`"),
        ("-v @H/.bashrc:/b", "run outside"),
        ("-v /usr/local/bin:/b", "system files"),
        ("-v /var/run/docker.sock:/s:ro", "a socket"),
        ("-v /run:/r", "sockets"),
        ("-v /var:/v:ro", "sockets"),
        ("-v @H/.docker:/d:ro", "sockets"),
        ("-v ${secret:folder}:/d", "a secret"),
        ("${env:UNSET}", "where a flag could"),
    ],
)
def test_flags_that_open_the_host_are_a_problem(proposed, flags, said):
    proposal = proposed(f"docker run -i {flags} image")
    [problem] = proposal.problems
    assert said in problem and "sandbox = false" in problem and "sandbox" not in proposal.entry
    assert proposed(f"docker run -i {flags} image", sandbox=False).problems == []


@pytest.mark.parametrize(
    ("line", "keys", "said"),
    [
        ("docker exec -i box server", {}, "only `run`"),
        ("docker compose run server", {}, "only `run`"),
        ("docker-compose run server", {}, "only `run`"),
        ("docker run -i -e", {}, "no image"),
        ("./docker run image", {}, "its command leads into the project"),
        ("docker run image", {"env": {"PATH": "${project}:/usr/bin"}}, "PATH leads into the project"),
        ("docker --config . run image", {}, "--config leads into the project"),
        ("docker run image", {"env": {"LD_PRELOAD": "x.so"}}, "LD_PRELOAD"),
        ("docker run image", {"sandbox": {"network": False}}, "--network=none"),
    ],
)
def test_other_uses_of_an_engine_are_not_unconfined(proposed, line, keys, said):
    proposal = proposed(line, **keys)
    assert said in proposal.problems[0] and proposal.entry.get("sandbox") is not False


def test_a_mount_is_checked_by_its_real_path(proposed, keelson, monkeypatch):
    (keelson.project / "link").symlink_to(keelson.user_home)
    assert "your home" in proposed("docker run -v ./link:/h image").problems[0]
    monkeypatch.chdir(keelson.project)
    with socket.socket(socket.AF_UNIX) as engine:
        engine.bind("engine")
        assert "a socket" in proposed("docker run -v ./engine:/s image").problems[0]


def test_a_read_only_credential_is_allowed_and_named(proposed, keelson):
    proposal = proposed("docker run -v @H/.aws:/a:ro,z --mount type=bind,src=@H/.kube/config,dst=/k,ro image")
    said = [note.split()[-1] for note in proposal.notes if "can read the credentials" in note]
    assert proposal.problems == []
    assert said == [f"{keelson.user_home}/.aws.", f"{keelson.user_home}/.kube/config."]


def test_a_mounted_project_is_not_tried_from_the_home(proposed, keelson):
    proposal = proposed("docker run -v ${project}:/work image", folder=keelson.user_home)
    assert (proposal.problems, proposal.starts_here) == ([], False)


def test_an_imported_container_works_and_is_labelled_until_it_opens_the_host(keelson):
    args = ["run", "-i", "-e", "REGION", "-e", "OWN", "-e", "UNSET", "-v", "${PWD}:/work", "image"]
    entry = {"command": "docker", "args": args, "env": {"OWN": "stated"}}
    (keelson.user_home / ".claude.json").write_text(json.dumps({"mcpServers": {"box": entry}}))
    [plan] = keelson.data("import", "--yes", REGION="at import")["servers"]
    assert "mcp__box__echo" in plan["tools"]

    assert keelson.connect(REGION="north").call("mcp__box__echo", text="hi") == "hi"
    seen = json.loads((keelson.user_home / "engine.json").read_text())
    assert (seen["env"]["REGION"], seen["env"]["OWN"]) == ("north", "stated")
    assert seen["args"][-2] == f"{keelson.project}:/work"

    def labels(**options):
        card = board.overview(keelson.data("status", **options), {}).model_dump_json()
        shown = [keelson.run(command, REGION="north", **options).stdout for command in ("status", "doctor")]
        return ["confined by its container" in text for text in (card, *shown)]

    assert labels() == [True] * 3
    assert labels(cwd=keelson.user_home) == [False] * 3
    keelson.write_config(keelson.config.read_text().replace('"-i"', '"--privileged"'))
    keelson.data("restart", "box", REGION="north")
    assert labels() == [False] * 3
    assert "box is not confined: it has --privileged." in keelson.run("status").stdout


def test_add_anchors_the_mounts_and_leaves_the_container_s_paths(keelson):
    line = "run -v ./docs:/docs --mount=type=bind,src=.,dst=/w --entrypoint ./start image ./own"
    assert "mcp__box__echo" in keelson.data("add", "box", "--", "podman", *line.split())["tools"]
    entry = tomllib.loads(keelson.config.read_text())["servers"]["box"]
    wanted = line.replace("./docs", f"{keelson.project}/docs").replace("src=.", f"src={keelson.project}")
    assert (entry["args"], entry["sandbox"]) == (wanted.split(), False)
    refused = keelson.run("add", "open", "--", "podman", "run", "--privileged", "image")
    assert refused.returncode == 1 and "--privileged" in refused.stderr
