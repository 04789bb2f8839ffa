"""An HTTP proxy on loopback that lets one child reach the hosts on its list, by CONNECT or plain HTTP.

It sees names and ports, and never looks inside a tunnel. Other children can reach its port, so it has a
password that only its own child is told.
"""

import asyncio
import base64
import contextlib
import ipaddress
import secrets
import socket
from collections.abc import Mapping
from http import HTTPStatus
from urllib.parse import SplitResult, unquote, urlsplit

import h11

from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.guardian.denials.log import Denial, DenialLog
from keelson_mcp.settings.network_rules import WEB_PORTS, HostRule, parse_host
from keelson_mcp.system.http_client import authorities, tls_context
from keelson_mcp.system.proxies import PROXY_VARIABLES, proxy_for
from keelson_mcp.system.tasks import Tasks

MAX_CONNECTIONS = 128
SETUP_SECONDS = 30
_CHUNK = 64 * 1024
_REPLACED = frozenset({b"host", b"connection", b"keep-alive", b"proxy-connection", b"proxy-authorization"})
_VARIABLES = (*PROXY_VARIABLES, "npm_config_proxy", "npm_config_https_proxy")
Stream = tuple[asyncio.StreamReader, asyncio.StreamWriter]


class _Rejected(Exception):
    def __init__(self, status: HTTPStatus, why: str) -> None:
        challenge = 'Proxy-Authenticate: Basic realm="keelson-mcp"\r\n' if status == 407 else ""
        body = f"keelson-mcp sandbox: {why}\n".encode(errors="replace")
        head = f"HTTP/1.1 {status.value} {status.phrase}\r\n{challenge}Content-Length: {len(body)}\r\n"
        self.response = f"{head}Content-Type: text/plain\r\nConnection: close\r\n\r\n".encode() + body


class Proxy:
    """`outer` holds the caller's own proxy variables, which this one obeys in turn."""

    def __init__(self, hosts: tuple[str, ...], outer: Mapping[str, str], denials: DenialLog) -> None:
        self._denials = denials
        self._rules = [parse_host(host) for host in hosts]
        self._outer = outer
        self._login = f"keelson:{secrets.token_hex(16)}"
        self._tasks = Tasks()
        self._clients: set[asyncio.StreamWriter] = set()

    async def open(self) -> None:
        self._server = await asyncio.start_server(self._accept, "127.0.0.1", 0)
        self._port: int = self._server.sockets[0].getsockname()[1]

    async def close(self) -> None:
        self._server.close()
        for client in self._clients:
            client.transport.abort()
        await self._tasks.close()

    @property
    def ports(self) -> list[int]:
        """The ports that the child may connect to."""
        return [self._port, *(rule.direct_port for rule in self._rules if rule.direct_port)]

    @property
    def env(self) -> dict[str, str]:
        through = dict.fromkeys(_VARIABLES, f"http://{self._login}@127.0.0.1:{self._port}")
        return through | {"NO_PROXY": "", "no_proxy": "", "npm_config_noproxy": "", "NODE_USE_ENV_PROXY": "1"}

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        if len(self._clients) >= MAX_CONNECTIONS or not self._server.is_serving():
            why = f"a server may have {MAX_CONNECTIONS} connections at once."
            writer.write(_Rejected(HTTPStatus.SERVICE_UNAVAILABLE, why).response)
            writer.close()
            return
        self._clients.add(writer)
        self._tasks.start(self._serve(reader, writer))

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            await self._relay(reader, writer)
        except _Rejected as refusal:
            if not writer.is_closing():
                writer.write(refusal.response)
                # Closing on a body that is still being sent would reset the connection, and lose the reason.
                with contextlib.suppress(OSError):
                    writer.write_eof()
                    async with asyncio.timeout(2):
                        while await reader.read(_CHUNK):
                            pass
        except (OSError, RuntimeError, h11.ProtocolError):
            pass  # One end hung up, which uvloop may report as a RuntimeError.
        finally:
            self._clients.discard(writer)
            writer.close()

    async def _relay(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        incoming = h11.Connection(h11.SERVER)
        try:
            async with asyncio.timeout(SETUP_SECONDS):
                request = await _next_event(incoming, reader)
            if not isinstance(request, h11.Request):
                return
            url, asked = self._admit(request)
        except (ValueError, h11.ProtocolError):
            raise _Rejected(HTTPStatus.BAD_REQUEST, "this proxy takes CONNECT and http:// URLs.") from None
        tunnel = request.method == b"CONNECT"
        with contextlib.ExitStack() as opened:
            try:
                async with asyncio.timeout(SETUP_SECONDS):
                    outer = self._outer_proxy(asked, "https" if tunnel else "http")
                    far_reader, far_writer = await (self._open_outer(outer) if outer else _connect(asked))
            except (OSError, ValueError) as error:
                cause = getattr(error, "strerror", None) or type(error).__name__
                raise _Rejected(HTTPStatus.BAD_GATEWAY, f"{asked} is allowed, but: {cause}.") from None
            opened.callback(far_writer.transport.abort)
            # `drain` then waits for an empty buffer, so the abort loses no data.
            far_writer.transport.set_write_buffer_limits(1)
            if not tunnel:
                sending = _send_request(_forwarded(request, url, asked, outer), incoming, reader, far_writer)
            else:
                if outer:
                    headers = [(b"Host", str(asked).encode()), *_login_header(outer)]
                    forwarded = h11.Request(method="CONNECT", target=str(asked), headers=headers)
                    far_writer.write(h11.Connection(h11.CLIENT).send(forwarded))
                    await _await_tunnel(far_reader, asked)
                writer.write(b"HTTP/1.1 200 Connection established\r\n\r\n")
                far_writer.write(incoming.trailing_data[0])
                sending = _copy(reader, far_writer)
            upward = self._tasks.start(sending)
            opened.callback(upward.cancel)
            await _copy(far_reader, writer)
            if tunnel:
                await asyncio.wait([upward], timeout=SETUP_SECONDS)

    def _admit(self, request: h11.Request) -> tuple[SplitResult, HostRule]:
        given = dict(request.headers).get(b"proxy-authorization", b"").partition(b" ")[2]
        if not secrets.compare_digest(given, base64.b64encode(self._login.encode())):
            raise _Rejected(HTTPStatus.PROXY_AUTHENTICATION_REQUIRED, "use the login in HTTPS_PROXY.")
        tunnel, target = request.method == b"CONNECT", request.target.decode()
        url = urlsplit(f"//{target}" if tunnel else target)
        asked = parse_host(url.netloc.rpartition("@")[2])
        if asked.subdomains or not (tunnel or url.scheme == "http"):
            raise ValueError
        asked = asked._replace(port=asked.port or (443 if tunnel else 80))
        if not any(rule.admits(asked) for rule in self._rules):
            rule = asked._replace(port=None) if asked.port in WEB_PORTS else asked
            self._denials.add(Denial("network", f"connecting to {asked}", ("--network", str(rule))))
            raise _Rejected(HTTPStatus.FORBIDDEN, f"{asked} is not in this server's sandbox.network.")
        return url, asked

    def _outer_proxy(self, asked: HostRule, scheme: str) -> SplitResult | None:
        if not asked.needs_lookup and (asked.host == "localhost" or _is_this_machine(asked.host.strip("[]"))):
            return None
        return urlsplit(address) if (address := proxy_for(f"{scheme}://{asked}", self._outer)) else None

    async def _open_outer(self, outer: SplitResult) -> Stream:
        if outer.scheme == "http":
            return await asyncio.open_connection(outer.hostname, outer.port or 80)
        if outer.scheme != "https":
            raise _Rejected(HTTPStatus.BAD_GATEWAY, "your own proxy must be an http:// or https:// one.")
        try:
            context = await asyncio.to_thread(tls_context, authorities(self._outer))
        except Refusal as refusal:
            raise _Rejected(HTTPStatus.BAD_GATEWAY, refusal.message) from None
        return await asyncio.open_connection(outer.hostname, outer.port or 443, ssl=context)


async def _connect(asked: HostRule) -> Stream:
    """Connect to the addresses that were checked. A second lookup of the name could return others."""
    loop = asyncio.get_running_loop()
    found = await loop.getaddrinfo(asked.host.strip("[]"), asked.port, type=socket.SOCK_STREAM)
    *others, last = addresses = list(dict.fromkeys(str(entry[4][0]) for entry in found))
    if asked.needs_lookup and any(map(_is_this_machine, addresses)):
        why = f"{asked.host} points at a loopback or link-local address; list that address instead."
        raise _Rejected(HTTPStatus.FORBIDDEN, why)
    for address in others:
        with contextlib.suppress(OSError):
            async with asyncio.timeout(3):
                return await asyncio.open_connection(address, asked.port)
    return await asyncio.open_connection(last, asked.port)


def _is_this_machine(text: str) -> bool:
    address = ipaddress.ip_address(text)
    address = getattr(address, "ipv4_mapped", None) or address
    return address.is_loopback or address.is_link_local or address.is_unspecified


def _login_header(outer: SplitResult | None) -> list[tuple[bytes, bytes]]:
    if not outer or not outer.username:
        return []
    pair = f"{unquote(outer.username)}:{unquote(outer.password or '')}"
    return [(b"Proxy-Authorization", b"Basic " + base64.b64encode(pair.encode()))]


def _forwarded(
    request: h11.Request, url: SplitResult, asked: HostRule, outer: SplitResult | None
) -> h11.Request:
    authority = str(asked).removesuffix(":80")
    path = (url.path or "/") + (f"?{url.query}" if url.query else "")
    kept = [(name, value) for name, value in request.headers.raw_items() if name.lower() not in _REPLACED]
    return h11.Request(
        method=request.method,
        target=f"http://{authority}{path}" if outer else path,
        headers=[(b"Host", authority.encode()), *kept, (b"Connection", b"close"), *_login_header(outer)],
    )


async def _await_tunnel(reader: asyncio.StreamReader, asked: HostRule) -> None:
    """Nothing of the child's may reach the outer proxy before it has become a tunnel."""
    with contextlib.suppress(asyncio.IncompleteReadError, asyncio.LimitOverrunError, OSError):
        async with asyncio.timeout(SETUP_SECONDS):
            if (await reader.readuntil(b"\r\n\r\n")).partition(b" ")[2].startswith(b"2"):
                return
    raise _Rejected(HTTPStatus.BAD_GATEWAY, f"{asked} is allowed, but your own proxy did not connect to it.")


async def _next_event(connection: h11.Connection, reader: asyncio.StreamReader) -> object:
    while (event := connection.next_event()) is h11.NEED_DATA:
        connection.receive_data(await reader.read(_CHUNK))
    return event


async def _send_request(
    request: h11.Request, incoming: h11.Connection, reader: asyncio.StreamReader, far: asyncio.StreamWriter
) -> None:
    """Forward exactly one request, because a second on the same connection could name another host."""
    outgoing = h11.Connection(h11.CLIENT)
    with contextlib.suppress(OSError, RuntimeError, h11.ProtocolError):
        far.write(outgoing.send(request))
        while isinstance(event := await _next_event(incoming, reader), h11.Data):
            far.write(outgoing.send(event))
            await far.drain()
        far.write(outgoing.send(h11.EndOfMessage()))
        while await reader.read(_CHUNK):
            pass
    far.close()  # The child has hung up.


async def _copy(source: asyncio.StreamReader, sink: asyncio.StreamWriter) -> None:
    with contextlib.suppress(OSError, RuntimeError):
        while data := await source.read(_CHUNK):
            sink.write(data)
            await sink.drain()
        if sink.can_write_eof():
            sink.write_eof()
            return
    sink.close()
