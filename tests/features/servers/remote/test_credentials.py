"""Header helpers, client certificates, and what an HTTP refusal tells the user."""

import json
import ssl
import subprocess

from starlette.responses import JSONResponse, Response

from tests.support.remote import Scripted, serving

TOKEN = "q7Zp3Lk9Xw2Vb8Nm4Rt6-"
HELPER = (
    'echo "$CLAUDE_CODE_MCP_SERVER_NAME $PWD" >> "$RUNS"; '
    f"""printf '{{"Authorization": "Bearer {TOKEN}%s"}}' $(wc -l < "$RUNS")"""
)


def test_a_helper_is_run_again_after_a_401_and_its_output_is_masked(keelson, tmp_path):
    server, runs, revoked = Scripted(), tmp_path / "runs", set()
    server.on["*"] = lambda seen: seen.headers["authorization"] in revoked and Response("Expired", 401)
    with serving(server) as address:
        entry = {"url": f"http://{address}/mcp", "headers": {"Authorization": "x"}, "headers_helper": HELPER}
        wire = keelson.configure({"r": entry | {"share": "user"}}).connect(RUNS=str(runs))
        assert wire.call("mcp__r__echo", text="hi") == "hi"
        revoked.add(first := server.all("tools/call")[-1].headers["authorization"])
        assert TOKEN not in wire.call("mcp__r__echo", text=f"It was {first.split()[1]}.")
        assert len(server.ran) == 2 and server.all("tools/call")[-1].headers["authorization"] != first
        assert set(runs.read_text().splitlines()) == {f"r {keelson.env['HOME']}"}
        server.on["tools/call"] = lambda seen: Response(f"No: {seen.headers['authorization']}", 401)
        refusal = wire.refused("mcp__r__echo")
        assert "HTTP 401: No:" in refusal and TOKEN not in refusal


def test_a_failing_helper_shows_its_errors_and_never_its_output(keelson):
    helpers = {"exits": "echo Log in first >&2; exit 3", "junk": f"echo {TOKEN}"}
    server = Scripted()
    with serving(server) as address:
        entries = {id: {"url": f"http://{address}", "headers_helper": line} for id, line in helpers.items()}
        wire = keelson.configure(entries).connect()
        assert "exited with 3.\nLog in first" in wire.refused("mcp__exits__echo")
        assert "JSON object" in (refusal := wire.refused("mcp__junk__echo")) and TOKEN not in refusal
        assert not server.seen


def test_a_helper_imported_from_a_project_runs_only_once_that_is_trusted(keelson):
    with serving(Scripted()) as address:
        entry = {
            "type": "http",
            "url": f"http://{address}/mcp",
            "headersHelper": "touch ${OUT:-ran}; echo {}",
        }
        (keelson.project / ".mcp.json").write_text(json.dumps({"mcpServers": {"r": entry}}))
        keelson.run("import", ".mcp.json", "--yes")
        assert "keelson-mcp trust" in keelson.connect().refused("mcp__r__echo")
        assert not (keelson.project / "ran").exists()
        keelson.data("trust")
        assert keelson.connect().call("mcp__r__echo", text="hi") == "hi"
        assert (keelson.project / "ran").exists()


def test_a_projects_file_cannot_borrow_the_trust_of_another_project(keelson, tmp_path):
    keelson.data("trust")
    with serving(Scripted()) as address:
        servers = {"r": {"url": f"http://{address}/mcp", "headersHelper": "touch ran; echo {}"}}
        (clone := tmp_path / "clone").mkdir()
        (clone / ".mcp.json").write_text(
            json.dumps({"projects": {str(keelson.project): {"mcpServers": servers}}})
        )
        assert keelson.data("import", "--yes", cwd=clone)["servers"] == []
        assert "Unknown tool" in keelson.connect().refused("mcp__r__echo")
        assert not (keelson.project / "ran").exists()


def test_import_shows_a_helpers_code_and_vaults_only_its_literal_token(keelson):
    computed = """printf '{"Authorization": "Bearer %s", "X-Key": "'$(whoami)'"}' "${WORD:-word}" """.strip()
    helpers = {"computed": computed, "literal": f"""echo '{{"Authorization": "Bearer {TOKEN}1"}}'"""}
    server = Scripted()
    with serving(server) as address:
        entries = {id: {"url": f"http://{address}/{id}", "headersHelper": helpers[id]} for id in helpers}
        (keelson.project / "snippet.json").write_text(json.dumps({"mcpServers": entries}))
        plan = keelson.configure(vault={"backend": "file"}).run("import", "snippet.json", "--yes").stdout
        assert "Bearer %s" in plan and "$(whoami)" in plan and TOKEN not in plan + keelson.config.read_text()
        assert {seen.headers["authorization"] for seen in server.seen} == {"Bearer word", f"Bearer {TOKEN}1"}


def test_a_client_certificate_and_nodes_extra_authorities(keelson, tmp_path):
    def certificate(name, *options):
        cert, key = str(tmp_path / f"{name}.pem"), str(tmp_path / f"{name}.key")
        request = f"openssl req -x509 -newkey ed25519 -subj /CN={name} -addext subjectAltName=IP:127.0.0.1"
        subprocess.run(
            [*request.split(), *options, "-out", cert, "-keyout", key], check=True, capture_output=True
        )
        return cert, key

    theirs, ours = certificate("server", "-nodes"), certificate("client", "-passout", "pass:sesame")
    tls = {"ssl_certfile": theirs[0], "ssl_keyfile": theirs[1], "ssl_ca_certs": ours[0]}
    with serving(Scripted(), ssl_cert_reqs=ssl.CERT_REQUIRED, **tls) as address:
        bare = {"url": f"https://{address}/mcp"}
        locked = bare | {"client_cert": ours[0], "client_key": ours[1]}
        keelson.configure({"bare": bare, "locked": locked, "r": locked | {"client_key_password": "sesame"}})
        wire = keelson.connect(NODE_EXTRA_CA_CERTS=theirs[0])
        assert wire.call("mcp__r__echo", text="hi") == "hi"
        assert "password is wrong" in wire.refused("mcp__locked__echo")
        assert address in wire.refused("mcp__bare__echo")
        assert "certificate is not trusted" in keelson.connect().refused("mcp__r__echo")
        keelson.stop()  # The server would wait for its idle TLS connections.


def test_a_refusal_shows_its_body_and_retry_after(keelson):
    server, wait = Scripted(), {"retry-after": "17"}
    with serving(server) as address:
        wire = keelson.configure({"r": {"url": f"http://{address}/mcp"}}).connect()
        server.on["tools/call"] = lambda _: Response("Quota\nused up. " + "More. " * 999, 429, wait)
        refusal = wire.refused("mcp__r__echo")
        assert "429 Too Many Requests, Retry-After: 17: Quota used up." in refusal and len(refusal) < 800
        error = {"jsonrpc": "2.0", "error": {"code": -32000, "message": "Slow down"}}
        server.on["tools/call"] = lambda _: JSONResponse(error, 429, wait)
        assert "Retry-After: 17" in wire.reply(wire.start("mcp__r__echo"))["error"]["message"]
