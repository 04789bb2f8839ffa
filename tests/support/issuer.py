"""An OAuth issuer whose refresh tokens work once, and the MCP server that it protects, on loopback."""

import base64
import hashlib
import json
import secrets
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlencode

from tests.support.waiting import PATIENCE_S


class Issuer(ThreadingHTTPServer):
    def __init__(self, tls=None):
        super().__init__(("127.0.0.1", 0), Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.origin = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        self.url = f"{self.origin}/mcp"
        self.registers = True
        self.client_secret = None
        self.listed = self.origin
        """The issuer that the server names."""
        self.metadata = {}
        """What the issuer publishes in place of the usual."""
        self.redirect_uri = None
        """The only one that is registered, if any."""
        self.lifetime = 3600
        self.down = False
        self.codes, self.access, self.refresh = {}, {}, {}
        self.issued = []
        """Every code and token."""
        self.refreshes = 0
        self.bearers = []
        """The path and the Authorization header of each MCP request."""
        self.rejections = None
        """A barrier that holds each 401 until all the expected ones are there."""
        self.refreshing, self.may_answer = threading.Event(), threading.Event()
        self.may_answer.set()
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def mint(self, table, value):
        self.issued.append(token := secrets.token_urlsafe(24))
        table[token] = value
        return token

    def close(self):
        self.may_answer.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        """A host that a test kills leaves broken pipes."""


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, status, body=None, **headers):
        data = b"" if body is None else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {
            "Content_Type": "application/json",
            "Content_Length": len(data),
            **headers,
        }.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        self.wfile.write(data)

    def do_GET(self):
        issuer, origin = self.server, self.server.origin
        path, _, query = self.path.partition("?")
        if path == "/.well-known/oauth-protected-resource/mcp":
            metadata = {
                "resource": issuer.url,
                "authorization_servers": [issuer.listed],
                "scopes_supported": ["read"],
            }
            return self.reply(200, metadata)
        if path.startswith("/.well-known/oauth-authorization-server"):
            endpoints = ["authorization", "token", "revocation"] + ["registration"] * issuer.registers
            metadata = {"issuer": origin, "response_types_supported": ["code"]}
            metadata["code_challenge_methods_supported"] = ["S256"]
            metadata["token_endpoint_auth_methods_supported"] = ["client_secret_post", "none"]
            metadata |= {f"{name}_endpoint": f"{origin}/{name}" for name in endpoints}
            return self.reply(200, metadata | issuer.metadata)
        if path == "/authorization":
            asked = dict(parse_qsl(query))
            if issuer.redirect_uri not in (None, asked["redirect_uri"]):
                return self.reply(400)
            answer = urlencode({"code": issuer.mint(issuer.codes, asked), "state": asked["state"]})
            return self.reply(302, Location=f"{asked['redirect_uri']}?{answer}")
        return self.reply(405 if path == "/mcp" else 404)

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"])).decode()
        match self.path:
            case "/registration":
                self.reply(201, json.loads(body) | {"client_id": "dynamic"})
            case "/token":
                self.token(dict(parse_qsl(body)))
            case "/revocation":
                self.server.access.clear()
                self.server.refresh.clear()
                self.reply(200)
            case _:
                self.mcp(json.loads(body))

    def token(self, form):
        issuer = self.server
        if issuer.down:
            return self.reply(503)
        if form.get("client_secret") != issuer.client_secret:
            return self.reply(401, {"error": "invalid_client"})
        if form["grant_type"] == "client_credentials":
            scope = form.get("scope", "read")
        elif form["grant_type"] == "refresh_token":
            issuer.refreshes += 1
            scope = issuer.refresh.pop(form["refresh_token"], None)
            issuer.refreshing.set()
            issuer.may_answer.wait(PATIENCE_S)
        else:
            asked = issuer.codes.pop(form["code"], {})
            proof = base64.urlsafe_b64encode(hashlib.sha256(form["code_verifier"].encode()).digest())
            scope = asked["scope"] if asked.get("code_challenge") == proof.decode().rstrip("=") else None
        if scope is None:
            return self.reply(400, {"error": "invalid_grant"})
        tokens = {
            f"{kind}_token": issuer.mint(getattr(issuer, kind), scope) for kind in ("access", "refresh")
        }
        return self.reply(
            200, tokens | {"token_type": "Bearer", "expires_in": issuer.lifetime, "scope": scope}
        )

    def mcp(self, message):
        issuer, bearer = self.server, self.headers.get("Authorization", "")
        issuer.bearers.append((self.path, bearer))
        name = message.get("params", {}).get("name")
        if (scope := issuer.access.get(bearer.removeprefix("Bearer "))) is None:
            if issuer.rejections and name:
                issuer.rejections.wait(PATIENCE_S)
            return self.reply(401, WWW_Authenticate="Bearer")
        if name == "erase" and "write" not in scope.split():
            return self.reply(403, WWW_Authenticate='Bearer error="insufficient_scope", scope="write"')
        if "id" not in message:
            return self.reply(202)
        about = {"name": "protected", "version": "1"}
        result = {
            "initialize": {
                "protocolVersion": "2025-11-25",
                "capabilities": {"tools": {}},
                "serverInfo": about,
            },
            "tools/list": {
                "tools": [{"name": n, "inputSchema": {"type": "object"}} for n in ("whoami", "erase")]
            },
            "tools/call": {"content": [{"type": "text", "text": f"{scope} by {bearer}"}]},
        }.get(message["method"])
        answer = {"result": result} if result else {"error": {"code": -32601, "message": "Method not found"}}
        return self.reply(200, {"jsonrpc": "2.0", "id": message["id"]} | answer)
