"""The page's own files. They hold no data, so they need no credential."""

import asyncio
from pathlib import Path

from starlette.responses import Response

from keelson_mcp.contract.refusal import Refusal

STATIC = Path(__file__).with_name("static")
_PAGE_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; connect-src 'self'; "
    "media-src data:; frame-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)
# A rib's HTML runs here. The sandbox gives it an origin of its own, even if it is opened in a tab.
_FRAME_POLICY = (
    "sandbox allow-scripts; default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; "
    "img-src data:; font-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'self'"
)
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_NAMES = {"/": "/static/index.html", "/frame": "/static/frame.html"}


def is_file(path: str) -> bool:
    return path in _NAMES or path.startswith("/static/")


async def serve(path: str) -> Response:
    name = _NAMES.get(path, path).removeprefix("/static/")
    headers = {
        "content-security-policy": _FRAME_POLICY if path == "/frame" else _PAGE_POLICY,
        "x-content-type-options": "nosniff",
        "x-dns-prefetch-control": "off",
        "referrer-policy": "no-referrer",
        "cross-origin-opener-policy": "unsafe-none" if path == "/frame" else "same-origin",
        "cache-control": "no-cache",
        "connection": "close",  # The connection is unauthenticated, so it would soon be closed anyway.
    }
    return Response(await asyncio.to_thread(_read, name), 200, headers, _TYPES[Path(name).suffix])


def _read(name: str) -> bytes:
    """The request only picks from a listing, and never becomes a path."""
    for file in STATIC.rglob("*"):
        if file.suffix in _TYPES and file.relative_to(STATIC).as_posix() == name:
            return file.read_bytes()
    raise Refusal("unknown_route", f"The viewer has no file {name[:200]!r}.")
