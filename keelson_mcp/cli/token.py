"""`token`: print or replace the bearer token."""

from typing import Annotated

import typer

from keelson_mcp.cli.host_client import HostClient
from keelson_mcp.cli.output import emit


def token(
    rotate: Annotated[bool, typer.Option("--rotate", help="Replace it, and disconnect its clients.")] = False,
) -> None:
    """Print the bearer token for HTTP and WebSocket clients."""
    with HostClient() as host:
        if rotate:
            host.request("token_rotate")
        value = host.request("token_show")
    emit({"token": value}, value)
