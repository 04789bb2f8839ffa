"""Proxy and certificate settings for outgoing connections, and readable causes for their failures."""

import asyncio
import logging
import os
import ssl
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

from keelson_mcp.contract.refusal import Refusal

if TYPE_CHECKING:
    import httpx2

logging.getLogger("httpx2").setLevel(logging.WARNING)  # Below that, it logs whole URLs.

logger = logging.getLogger(__name__)


class Authorities(NamedTuple):
    """The certificates to trust. A file or a folder replaces the system's, and `extra` adds to them."""

    file: str | None = None
    folder: str | None = None
    extra: str | None = None


@dataclass(frozen=True)
class ClientCertificate:
    file: str
    key_file: str | None
    password: str = field(repr=False)


class BadProxy(Refusal):
    """The proxy that an environment names cannot be used."""


def authorities(env: Mapping[str, str]) -> Authorities:
    return Authorities(
        *(env.get(name) or None for name in ("SSL_CERT_FILE", "SSL_CERT_DIR", "NODE_EXTRA_CA_CERTS"))
    )


def tls_context(trusted: Authorities, certificate: ClientCertificate | None = None) -> ssl.SSLContext:
    """It reads files, so use a thread. A client certificate is read each time, as it may be renewed."""
    if certificate is None:
        return _shared_context(trusted)
    context = _new_context(trusted)
    try:
        # Given no password at all, OpenSSL would ask for one on the terminal.
        context.load_cert_chain(certificate.file, certificate.key_file, certificate.password)
    except (OSError, ValueError) as error:
        cause = "it is not PEM, or its key or password is wrong"
        if isinstance(error, OSError) and not isinstance(error, ssl.SSLError):
            cause = f"it or its key cannot be read ({error.strerror})"
        message = f"The client certificate {certificate.file} cannot be used: {cause}."
        raise Refusal(
            "bad_config", message, "Correct client_cert, client_key or client_key_password."
        ) from None
    return context


def _new_context(trusted: Authorities) -> ssl.SSLContext:
    context = _trusting(trusted.file, trusted.folder)
    if trusted.extra:
        try:
            context.load_verify_locations(trusted.extra)
        except OSError as error:  # Node only warns too, so a stale value must not cut off every server.
            logger.warning("NODE_EXTRA_CA_CERTS names %s, which cannot be read: %s", trusted.extra, error)
    return context


_shared_context = lru_cache(maxsize=8)(_new_context)


def _trusting(ca_file: str | None, ca_folder: str | None) -> ssl.SSLContext:
    if not (ca_file or ca_folder):
        inherited = authorities(os.environ)
        if not (inherited.file or inherited.folder):
            import httpx2

            return httpx2.create_ssl_context(trust_env=False)
        # OpenSSL's defaults would follow those variables, which belong to whoever started the host.
        system = ssl.get_default_verify_paths()
        ca_file = system.openssl_cafile if os.path.isfile(system.openssl_cafile) else None
        ca_folder = system.openssl_capath
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    try:
        context.load_verify_locations(ca_file, ca_folder)
    except OSError as error:
        message = f"The certificates in {ca_file or ca_folder} cannot be read: {error.strerror}."
        raise Refusal("bad_config", message, "Correct SSL_CERT_FILE where the agent starts.") from None
    return context


async def route(
    to: str,
    proxy: str | None,
    trusted: Authorities,
    *,
    encrypted: bool,
    certificate: ClientCertificate | None = None,
    **options: Any,
) -> "httpx2.AsyncHTTPTransport":
    """An HTTP transport that ignores the host's environment. `to` names the destination in a refusal."""
    import httpx2

    if encrypted or proxy:
        context = await asyncio.to_thread(tls_context, trusted, certificate)
    else:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # It trusts nobody, and so reads no files.
    tunnel = await asyncio.to_thread(tls_context, trusted) if proxy and proxy.startswith("https:") else None
    try:
        through = httpx2.Proxy(proxy, ssl_context=tunnel) if proxy else None
        return httpx2.AsyncHTTPTransport(verify=context, proxy=through, trust_env=False, **options)
    except (ValueError, ImportError, httpx2.InvalidURL):
        message = f"The proxy for {to} is not a valid http:// or https:// URL."
        raise BadProxy("bad_config", message, "Correct HTTPS_PROXY or HTTP_PROXY.") from None


def cause_of(error: BaseException) -> str:
    """Why a connection failed, from the root of an error's chain. A library's text may quote a URL."""
    while inner := (
        error.exceptions[0] if isinstance(error, BaseExceptionGroup) else error.__cause__ or error.__context__
    ):
        if isinstance(error, TimeoutError) or (isinstance(error, OSError) and error.errno):
            break
        error = inner
    if problem := getattr(error, "verify_message", None):
        return (
            f"its certificate is not trusted ({problem.rstrip('.')}; NODE_EXTRA_CA_CERTS can add your own CA)"
        )
    if getattr(error, "reason", None) == "TLSV13_ALERT_CERTIFICATE_REQUIRED":
        return "it requires a client certificate (see client_cert)"
    if isinstance(error, TimeoutError):
        return "the connection timed out"
    if isinstance(error, ConnectionRefusedError):
        return "the connection was refused"
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    return f"the connection failed with {type(error).__name__}"
