"""Proxy and certificate settings for outgoing connections, and readable causes for their failures."""

import asyncio
import logging
import os
import ssl
from collections.abc import Mapping
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from keelson_mcp.contract.refusal import Refusal

if TYPE_CHECKING:
    import httpx2

logging.getLogger("httpx2").setLevel(logging.WARNING)  # Below that, it logs whole URLs.

Authorities = tuple[str | None, str | None]


class BadProxy(Refusal):
    """The proxy that an environment names cannot be used."""


def authorities(env: Mapping[str, str]) -> Authorities:
    """The file and the folder of certificates that an environment names."""
    return env.get("SSL_CERT_FILE") or None, env.get("SSL_CERT_DIR") or None


@lru_cache(maxsize=8)
def trust(ca_file: str | None, ca_folder: str | None) -> ssl.SSLContext:
    """A context that trusts these certificates, or else the system's. It reads files, so use a thread."""
    if not (ca_file or ca_folder):
        if not any(authorities(os.environ)):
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
    to: str, proxy: str | None, trusted: Authorities, *, encrypted: bool, **options: Any
) -> "httpx2.AsyncHTTPTransport":
    """An HTTP transport that ignores the host's environment. `to` names the destination in a refusal."""
    import httpx2

    if encrypted or proxy:
        context = await asyncio.to_thread(trust, *trusted)
    else:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # It trusts nobody, and so reads no files.
    try:
        tunnel = context if proxy and proxy.startswith("https:") else None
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
        return f"its certificate is not trusted ({problem.rstrip('.')}; SSL_CERT_FILE can name your own CA)"
    if isinstance(error, TimeoutError):
        return "the connection timed out"
    if isinstance(error, ConnectionRefusedError):
        return "the connection was refused"
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    return f"the connection failed with {type(error).__name__}"
