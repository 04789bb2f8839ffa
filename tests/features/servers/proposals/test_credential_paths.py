import json
import sys
import tomllib

import pytest
import tomlkit

from keelson_mcp.features.servers.proposals.proposed_grants import propose
from keelson_mcp.settings.home import Home
from tests.support.keelson import FIXTURES

FILES = ".aws/config .kube/config .config/gcloud/a .azure/a .ssh/key work/kube.yaml work/key.json"


@pytest.fixture
def keelson(keelson):
    for name in FILES.split():
        (keelson.user_home / name).parent.mkdir(parents=True, exist_ok=True)
        (keelson.user_home / name).touch()
    return keelson


def proposed(keelson, line, env, **keys):
    entry = {"command": "cat", "args": line.split(), "env": env, **keys}
    proposal = propose(entry, id="s", folder=keelson.project, env=keelson.env, home=Home.at(keelson.home))
    start = f"`keelson-mcp grant s --read {keelson.user_home}/"
    return proposal, [note.partition(start)[2].removesuffix("`.") for note in proposal.notes if start in note]


@pytest.mark.parametrize(
    ("line", "env", "places"),
    [
        ("", {"AWS_PROFILE": "demo"}, [".aws"]),
        ("", {"AWS_PROFILE": "${secret:profile}"}, [".aws"]),
        ("AWS_PROFILE=demo server", {}, [".aws"]),
        ("awslabs.core-mcp-server --profile demo", {}, [".aws"]),
        ("", {"KUBECONFIG": "~/.kube/config:${env:HOME}/work/kube.yaml"}, [".kube/config", "work/kube.yaml"]),
        ("--kubeconfig=~/work/kube.yaml", {"K8S_CONTEXT": "a"}, ["work/kube.yaml"]),
        ("", {"K8S_CONTEXT": "a"}, [".kube/config"]),
        ("", {"GOOGLE_APPLICATION_CREDENTIALS": "~/work/key.json"}, ["work/key.json"]),
        ("", {"CLOUDSDK_CORE_PROJECT": "a"}, [".config/gcloud"]),
        ("", {"AZURE_CONFIG_DIR": "~/.azure"}, [".azure"]),
        ("--key ~/.ssh/key", {}, [".ssh/key"]),
        ("browser --profile demo", {"AWS_REGION": "north", "AWS_PROFILE": "${env:UNSET:-}"}, []),
        ("", {"KUBECONFIG": "~/absent"}, []),
    ],
)
def test_credentials_are_named_and_never_granted(keelson, line, env, places):
    proposal, warned = proposed(keelson, line, env)
    assert (warned, proposal.problems, proposal.entry.get("sandbox")) == (places, [], None)


@pytest.mark.parametrize(
    "sandbox",
    [
        False,
        {"read_credentials": ["~/.aws"]},
        {"read_credentials": ["~/.aws/config"]},
        {"declined": ["~/.aws"]},
    ],
)
def test_what_is_settled_has_no_warning(keelson, sandbox):
    assert proposed(keelson, "", {"AWS_PROFILE": "demo"}, sandbox=sandbox)[1] == []


def test_import_replace_and_doctor_warn_until_it_is_granted(keelson):
    args = [str(FIXTURES / "fault_server.py"), "a"]
    entry = {"command": sys.executable, "args": args, "env": {"AWS_PROFILE": "demo"}}
    (keelson.user_home / ".claude.json").write_text(json.dumps({"mcpServers": {"cloud": entry}}))
    remedy = f"keelson-mcp grant cloud --read {keelson.user_home}/.aws"
    for command in ("import --yes", "connect claude --replace", "doctor"):
        assert remedy in keelson.run(*command.split()).stdout, command

    keelson.data("disconnect")
    config = tomllib.loads(keelson.config.read_text())
    config["servers"]["cloud"].setdefault("sandbox", {})["read_credentials"] = ["~/.aws"]
    keelson.write_config(tomlkit.dumps(config))
    [connected] = keelson.data("connect", "claude", "--replace")["clients"]
    assert connected["replaced"] and connected["notes"] == []
    assert "AWS_PROFILE" not in keelson.run("doctor").stdout
