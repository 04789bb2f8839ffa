import contextlib
import json
import os
import signal
import socket
import ssl
import subprocess
import sys
import threading
import time

import httpx2
import pytest

from keelson_mcp.transports.stdio import host_launcher
from tests.support.issuer import Issuer
from tests.support.waiting import PATIENCE_S, eventually, is_running
from tests.support.wire import text_of

WHOAMI = "mcp__docs__whoami"


@pytest.fixture
def issuer(keelson):
    issuer = Issuer()
    configure(keelson, issuer.url)
    yield issuer
    issuer.close()


def configure(keelson, url, **entry):
    keelson.configure({"docs": {"url": url, **entry}}, vault={"backend": "file"})


def paste_login(keelson, typed="{}\n".format):
    """Log in as a user does whose browser is on another machine."""
    with subprocess.Popen(
        [keelson.program, "--json", "login", "docs", "--no-browser"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        cwd=keelson.project,
        env=keelson.env,
    ) as command:
        if url := next((line.strip() for line in command.stderr if line.startswith("  http")), None):
            command.stdin.write(typed(httpx2.get(url, trust_env=False).headers["Location"]))
        return json.loads(command.communicate(timeout=PATIENCE_S)[0])


@pytest.fixture
def client(keelson, issuer):
    assert WHOAMI in paste_login(keelson)["data"]["tools"]
    client = keelson.connect()
    client.call(WHOAMI)
    return client


def test_a_browser_login_brings_the_tools_to_a_connected_agent(keelson, issuer):
    client = keelson.connect()
    assert WHOAMI not in client.names()
    assert "keelson-mcp login docs" in keelson.data("status")["servers"][0]["error"]
    browser = keelson.root / "browser"
    browser.write_text(f"#!{sys.executable}\nimport sys, urllib.request as r\nr.urlopen(sys.argv[1]).read()")
    browser.chmod(0o700)
    assert WHOAMI in keelson.data("login", "docs", BROWSER=str(browser))["tools"]
    client.hear("tools/list_changed")
    assert client.call(WHOAMI).startswith("read by Bearer")


def test_five_agents_in_five_projects_cause_one_refresh_and_no_token_is_on_record(keelson, issuer):
    paste_login(keelson, lambda address: f"\nnot it\n  '{address.removeprefix('http://')}' \r\n")
    clients = []
    for number in range(5):
        (folder := keelson.root / f"project{number}").mkdir()
        clients.append(keelson.connect(cwd=folder, stateless=number % 2))
        clients[-1].call(WHOAMI)
    issuer.rejections = threading.Barrier(5)
    for expiry in (1, 2):
        issuer.access.clear()
        calls = [(client, client.start(WHOAMI)) for client in clients]
        answers = [text_of(client.reply(id)["result"]) for client, id in calls]
        assert all(answer.startswith("read by Bearer") for answer in answers), answers
        assert issuer.refreshes == expiry
    keelson.stop()
    files = [path for path in keelson.home.rglob("*") if path.is_file()]
    holders = {path.name for path in files for token in issuer.issued if token.encode() in path.read_bytes()}
    assert len(holders) == 1 and "secrets" in holders.pop()
    assert not any(token in answer for token in issuer.issued for answer in answers)


@pytest.mark.slow
def test_a_token_that_expired_while_the_host_was_down_is_refreshed_before_use(keelson, issuer):
    issuer.lifetime = 2
    paste_login(keelson)
    keelson.stop()
    issuer.lifetime, stale, before = 3600, set(issuer.access), issuer.refreshes
    issuer.bearers.clear()
    time.sleep(2)
    keelson.connect().call(WHOAMI)
    assert issuer.refreshes == before + 1
    assert not stale & {bearer.removeprefix("Bearer ") for _, bearer in issuer.bearers}


@pytest.mark.parametrize("ending", ["cancel", "stop"])
@pytest.mark.slow
def test_an_interrupted_call_keeps_the_rotated_refresh_token(keelson, issuer, client, ending):
    pid = keelson.pid()
    issuer.access.clear()
    issuer.may_answer.clear()
    id = client.start(WHOAMI)
    assert issuer.refreshing.wait(PATIENCE_S)
    if ending == "cancel":
        client.notify("notifications/cancelled", {"requestId": id})
        client.request("ping")
    else:
        os.kill(pid, signal.SIGTERM)
        eventually(lambda: "Leaving" in (keelson.home / host_launcher.LOG).read_text())
        time.sleep(1)  # A slow issuer: the host must wait for it.
    issuer.may_answer.set()
    if ending == "stop":
        eventually(lambda: not is_running(pid))
    fresh = keelson.connect()
    fresh.call(WHOAMI)
    issuer.access.clear()
    fresh.call(WHOAMI)
    assert issuer.refreshes == 2


@pytest.mark.slow
def test_a_host_killed_in_a_refresh_leaves_no_lock_to_wait_for(keelson, issuer, client):
    pid, unspent = keelson.pid(), dict(issuer.refresh)
    issuer.access.clear()
    issuer.may_answer.clear()
    client.start(WHOAMI)
    assert issuer.refreshing.wait(PATIENCE_S)
    os.kill(pid, signal.SIGKILL)
    eventually(lambda: not is_running(pid))
    issuer.refresh.update(unspent)  # As if the request had never arrived.
    issuer.may_answer.set()
    assert keelson.connect().call(WHOAMI).startswith("read")


def test_an_expired_login_names_the_command_and_a_new_login_works(keelson, issuer, client):
    issuer.access.clear()
    issuer.refresh.clear()
    for _ in range(2):
        assert "keelson-mcp login docs" in client.refused(WHOAMI)
    assert json.loads(keelson.cli("call", WHOAMI).stdout)["code"] == "login_required"
    assert issuer.refreshes == 1
    paste_login(keelson)
    client.call(WHOAMI)


@pytest.mark.slow
def test_an_outage_of_the_issuer_costs_no_login(issuer, client):
    issuer.access.clear()
    issuer.down = True
    assert "unavailable" in client.refused(WHOAMI)
    issuer.down = False
    eventually(lambda: not client.result(WHOAMI).get("isError"))


@pytest.mark.slow
def test_a_declined_login_leaves_the_former_one(keelson, client):
    declined = paste_login(keelson, lambda address: address.replace("code=", "error=access_denied&x=") + "\n")
    assert declined["code"] == "login_failed" and "access_denied" in declined["error"]
    client.call(WHOAMI)


@pytest.mark.slow
def test_the_next_login_asks_for_the_scope_that_a_call_lacked(keelson, client):
    assert "'write'" in client.refused("mcp__docs__erase")
    paste_login(keelson)
    assert client.call("mcp__docs__erase").startswith("read write")


def test_an_edited_url_gets_no_token(keelson, issuer, client):
    configure(keelson, f"{issuer.origin}/other")
    assert json.loads(keelson.cli("restart", "docs").stdout)["code"] == "login_required"
    assert {bearer for path, bearer in issuer.bearers if path == "/other"} == {""}


@pytest.mark.slow
def test_logging_out_revokes_and_forgets(keelson, issuer, client):
    assert keelson.data("login", "docs", "--logout")["revoked"]
    assert not issuer.refresh and keelson.data("secret", "list")["names"] == []
    assert "keelson-mcp login docs" in client.refused(WHOAMI)
    assert keelson.cli("login", "docs", "--logout").returncode == 4


def test_a_client_registered_by_hand(keelson, issuer):
    issuer.registers, issuer.client_secret = False, "the-client-secret"
    assert paste_login(keelson)["code"] == "registration_required"
    keelson.data("secret", "set", "app", input=issuer.client_secret)
    own = {"client_id": "mine", "client_secret": "${secret:app}", "scopes": ["write"]}
    configure(keelson, issuer.url, oauth=own)
    assert issuer.origin in paste_login(keelson)["error"]
    configure(keelson, issuer.url, oauth=own | {"issuer": issuer.origin})
    assert "data" in paste_login(keelson)
    issuer.access.clear()
    assert keelson.connect().call(WHOAMI).startswith("write by")


def test_an_imported_client_keeps_its_registered_redirect(keelson, issuer):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    issuer.registers, issuer.redirect_uri = False, f"http://localhost:{port}/callback"
    entry = {"type": "http", "url": issuer.url, "oauth": {"clientId": "mine", "callbackPort": port}}
    keelson.user_file(".claude.json", json.dumps({"mcpServers": {"docs": entry}}))
    keelson.configure(vault={"backend": "file"})
    keelson.data("import", "--yes")
    assert "oauth.redirect_uri" in keelson.cli("login", "docs", "--port", 1).stdout
    assert WHOAMI in paste_login(keelson)["data"]["tools"]


@pytest.mark.parametrize("key", ["issuer", "allow_issuer_mismatch", "assume_pkce"])
@pytest.mark.slow
def test_an_irregular_issuer_is_refused_until_the_key_that_the_remedy_names_is_set(keelson, issuer, key):
    if key == "assume_pkce":
        issuer.metadata = {"code_challenge_methods_supported": []}
    else:
        issuer.listed += "/tenant"
    refusal = json.dumps(paste_login(keelson))
    assert f"oauth.{key}" in refusal and "ServerSettings" not in refusal
    configure(keelson, issuer.url, oauth={key: issuer.origin if key == "issuer" else True})
    assert "data" in paste_login(keelson)
    issuer.access.clear()
    assert keelson.connect().call(WHOAMI).startswith("read by")


def test_client_credentials_need_no_login_and_leave_no_token_on_disk(keelson, issuer):
    issuer.client_secret = "the-client-secret"
    own = {"client_id": "mine", "client_secret": "${secret:app}", "issuer": issuer.origin}
    configure(keelson, issuer.url, oauth=own | {"grant": "client_credentials"})
    keelson.data("secret", "set", "app", input="a-mistyped-secret")
    assert "client credentials of docs do not work" in keelson.cli("login", "docs").stdout
    keelson.data("secret", "set", "app", input=issuer.client_secret)
    first, second = keelson.connect(), keelson.connect(stateless=True)
    answers = [first.call(WHOAMI), second.call(WHOAMI)]
    assert len(issuer.access) == 1
    issuer.access.clear()
    answers.append(first.call(WHOAMI))
    assert "oauth.scopes" in first.refused("mcp__docs__erase")
    keelson.stop()
    stored = b"".join(path.read_bytes() for path in keelson.home.rglob("*") if path.is_file())
    assert not [token for token in issuer.issued if token.encode() in stored or token in str(answers)]


def test_a_server_that_wants_a_client_certificate_gets_it_for_its_metadata_too(keelson, tmp_path):
    cert, key = str(tmp_path / "cert.pem"), str(tmp_path / "key.pem")
    request = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*request.split(), "-out", cert, "-keyout", key], check=True, capture_output=True)
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=cert)
    tls.load_cert_chain(cert, key)
    tls.verify_mode = ssl.CERT_REQUIRED
    with contextlib.closing(Issuer(tls)) as issuer:
        issuer.client_secret = "the-client-secret"
        own = {"client_id": "mine", "client_secret": issuer.client_secret, "issuer": issuer.origin}
        own["grant"] = "client_credentials"
        configure(keelson, issuer.url, oauth=own, client_cert=cert, client_key=key)
        assert WHOAMI in keelson.data("login", "docs", SSL_CERT_FILE=cert)["tools"]


def test_a_private_key_that_cannot_sign_is_named(keelson, issuer):
    own = {"client_id": "mine", "private_key": "no key", "issuer": issuer.origin}
    configure(keelson, issuer.url, oauth=own | {"grant": "client_credentials"})
    assert "cannot sign with RS256" in keelson.cli("login", "docs").stdout


def test_without_a_login_neither_sdk_is_imported(keelson, issuer):
    program = """
import asyncio, sys
from keelson_mcp import Host
async def main():
    async with Host(sys.argv[1]) as host:
        await host.tools()
        await host.call("mcp__host__status")
asyncio.run(main())
print([name for name in ("mcp", "opentelemetry.sdk") if name in sys.modules])
"""
    assert subprocess.check_output([sys.executable, "-c", program, keelson.home], env=keelson.env) == b"[]\n"
    assert issuer.bearers


def test_a_proxy_that_cannot_be_used_is_named(keelson):
    configure(keelson, "https://behind.invalid/mcp")
    done = keelson.cli("login", "docs", "--no-browser", https_proxy="ftp://127.0.0.1")
    assert "not a valid http:// or https:// URL" in done.stdout
