"""Where a remote server is, what may be sent to it, and what may be shown of it."""

import base64
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from http import HTTPStatus
from urllib.parse import parse_qsl, quote, unquote, urlsplit

from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.features.servers.inline_credentials import names_a_credential
from keelson_mcp.settings.servers import ServerEntry, check_url
from keelson_mcp.settings.variables import Variable, fill, variables
from keelson_mcp.system.http_client import Authorities, ClientCertificate, authorities
from keelson_mcp.system.proxies import is_loopback, proxy_for
from keelson_mcp.tools.redaction.masks import Mask

CONNECT_SECONDS = 10
MAX_QUOTED_CHARACTERS = 500


@dataclass(frozen=True)
class Endpoint:
    id: str
    url: str = field(repr=False)
    """Without userinfo, which has become a header."""
    headers: tuple[tuple[str, str], ...] = field(default=(), repr=False)
    insecure: bool = False
    proxy: str | None = field(default=None, repr=False)
    trusted: Authorities = field(default_factory=Authorities)
    certificate: ClientCertificate | None = None

    @property
    def origin(self) -> str:
        """All that is ever shown of the URL, since services put keys in paths as well as in queries."""
        return origin_of(self.url)

    @property
    def encrypted(self) -> bool:
        return self.url.startswith(("https:", "wss:"))

    @property
    def has_authorization(self) -> bool:
        return any(name == "authorization" for name, _ in self.headers)

    @property
    def credentials(self) -> set[str]:
        """The values that look like credentials, with and without a scheme such as `Bearer`."""
        named = [*self.headers, *parse_qsl(urlsplit(self.url).query)]
        values = {value for name, value in named if names_a_credential(name)}
        return values | {value.rpartition(" ")[2] for value in values}

    @cached_property
    def mask(self) -> Mask:
        """Masks the messages of a server or a library, which may quote any part of a request."""
        url = urlsplit(self.url)
        values = [value for _, value in (*self.headers, *parse_qsl(url.query)) if len(value) >= 8]
        return Mask([*self.credentials, *values, *(part for part in url.path.split("/") if len(part) >= 16)])

    def require_safe_transport(self) -> None:
        """Refuse if the network between here and the server could read credentials."""
        if not (self.encrypted or self.insecure or is_loopback(self.url)):
            raise Refusal(
                "insecure_url",
                f"The server {self.id} would be sent credentials in the clear, at {self.origin}.",
                f"Use https:// or wss://, or add `insecure = true` to [servers.{self.id}] in config.toml.",
            )

    def unreachable(self, cause: str) -> Refusal:
        through = f" through the proxy {origin_of(self.proxy)}" if self.proxy else ""
        return Refusal(
            "server_unreachable",
            f"The server {self.id} cannot be reached at {self.origin}{through}: {self.mask.apply(cause)}.",
            f"Check that it runs, and its url. `keelson-mcp restart {self.id}` tries again at once.",
        )

    def interrupted(self, cause: str) -> Refusal:
        message = f"The server {self.id} at {self.origin} broke off: {self.mask.apply(cause)}."
        return Refusal("server_exited", message, "`keelson-mcp status` shows whether it is back.")

    def explanation(self, body: bytes | bytearray, retry_after: str | None) -> str:
        """What the server said with an error status, to put after that status."""
        said, wait = self._quoted(body.decode(errors="replace")), self._quoted(retry_after or "")
        return (f", Retry-After: {wait}" if wait else "") + (f": {said}" if said else "")

    def _quoted(self, text: str) -> str:
        """One masked line. It is cut between words, since half a token would no longer be masked."""
        line = " ".join(self.mask.apply(text).split())
        if len(line) > MAX_QUOTED_CHARACTERS:
            line = re.sub(r"[\w.~+/=%-]*$", "…", line[:MAX_QUOTED_CHARACTERS], count=1, flags=re.ASCII)
        return "".join(filter(str.isprintable, line)).rstrip(".")

    def unauthorized(self, explanation: str = "") -> Refusal:
        if self.has_authorization:
            message = (
                f"The server {self.id} did not accept the credentials in its entry (HTTP 401{explanation})."
            )
            remedy = f"Correct them, or take them out and run `keelson-mcp login {self.id}`."
            return Refusal("login_required", message, remedy)
        message = f"The server {self.id} wants a login (HTTP 401{explanation})."
        return Refusal("login_required", message, f"Run `keelson-mcp login {self.id}`.")

    def redirected(self, location: str) -> Refusal:
        return Refusal(
            "bad_redirect",
            f"The server {self.id} at {self.origin} points to {origin_of(location)}, which was not followed.",
            f"If you trust that address, make it the url of [servers.{self.id}] in config.toml.",
        )


def origin_of(url: str) -> str:
    try:
        parts = urlsplit(url)
        host, port = parts.hostname or "", parts.port
    except ValueError:
        return "an invalid URL"
    usual = port in (None, 443 if parts.scheme in ("https", "wss") else 80)
    return f"{parts.scheme}://{f'[{host}]' if ':' in host else host}{'' if usual else f':{port}'}"


def status_text(status: int) -> str:
    """A status with its standard phrase. The server's own phrase could quote the request."""
    return f"HTTP {status} {next((known.phrase for known in HTTPStatus if known == status), '')}".rstrip()


def is_header_value(value: str) -> bool:
    return value.isascii() and value.replace("\t", " ").isprintable()


def locate(
    id: str,
    entry: ServerEntry,
    value_of: Callable[[Variable], str],
    env: Mapping[str, str],
    certificate: ClientCertificate | None = None,
) -> Endpoint:
    """A remote entry, filled in for a caller whose environment is `env`."""
    template = entry.url or ""
    try:
        url = urlsplit(check_url(fill_url(template, value_of).strip()))
    except ValueError as error:
        raise Refusal("bad_config", f"The url of the server {id}, once filled in: {error}.") from None
    headers = {name.lower(): fill(value, value_of).strip() for name, value in entry.headers.items()}
    for name, value in headers.items():
        if not is_header_value(value):
            message = f"The header {name} of the server {id} holds a line break or is not printable ASCII."
            raise Refusal("bad_config", message, "Correct its value, or the secret or variable in it.")
    if url.username or url.password:
        pair = f"{unquote(url.username or '')}:{unquote(url.password or '')}"
        headers.setdefault("authorization", "Basic " + base64.b64encode(pair.encode()).decode())
    address = url._replace(netloc=url.netloc.rpartition("@")[2], fragment="").geturl()
    endpoint = Endpoint(
        id,
        address,
        tuple(headers.items()),
        entry.insecure,
        proxy_for(address, env),
        authorities(env),
        certificate,
    )
    secret_in_url = any(v.kind == "secret" or names_a_credential(v.name) for v in variables(template))
    if headers or secret_in_url or endpoint.credentials:
        endpoint.require_safe_transport()
    return endpoint


def fill_url(template: str, value_of: Callable[[Variable], str]) -> str:
    """A variable may be the URL's start or its host. Anywhere else its value stays one piece of text."""
    url, *rest = fill(template, lambda _: "\0").split("\0")
    for index, variable in enumerate(variables(template)):
        value, after = value_of(variable), "".join(rest[index:])
        if "?" in url or ("://" in url and url.count("/") == 2 and re.match(r"[^/?]*@", after)):
            value = quote(value, safe="", errors="replace")
        elif url.count("/") > 2:
            value = quote(value, errors="replace")
        url += value + rest[index]
    return url
