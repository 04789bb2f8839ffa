"""`login`: the user's side of an OAuth login. The host does the rest, and only the host sees the tokens."""

import threading
from typing import Annotated

import typer

from keelson_mcp.cli.host_client import HostClient, request
from keelson_mcp.cli.output import emit, note
from keelson_mcp.cli.terminal import has_display
from keelson_mcp.contract.json import Json
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.system.plural import count

_TIMEOUT_SECONDS = 600


def login(
    id: Annotated[str, typer.Argument(help="A remote server's id.")],
    no_browser: Annotated[bool, typer.Option("--no-browser", help="Only print the address.")] = False,
    logout: Annotated[bool, typer.Option("--logout", help="Revoke the login and forget it.")] = False,
    port: Annotated[
        int, typer.Option(min=0, max=65535, help="The redirect port, if the issuer requires a fixed one.")
    ] = 0,
) -> None:
    """Log in to a remote server with OAuth, once for all agents."""
    if logout:
        ended = request("logout", id=id)
        unrevoked = "" if ended["revoked"] else " Its issuer did not confirm that the tokens are revoked."
        emit(ended, f"Logged out of {id}.{unrevoked}")
        return
    # Keep one connection open throughout, so that the host does not exit as idle during the wait.
    with HostClient() as host:
        method = host.request("login_method", id=id)
        if port and method["port"] not in (None, port):
            message = f"The `oauth.redirect_uri` of {id} has the port {method['port']}, not {port}."
            raise Refusal("bad_arguments", message, "Leave out --port, or change that key.")
        if method["grant"] == "client_credentials":
            done = host.request("restart_server", id=id)
        else:
            done = _authorize(host, id, method["port"] or port, open_browser=not no_browser)
    emit(done, f"Logged in to {id}, which has {count(len(done['tools']), 'tool')}.")


def _authorize(host: HostClient, id: str, port: int, *, open_browser: bool) -> Json:
    import webbrowser

    from keelson_mcp.cli.login_redirect import RedirectServer

    with RedirectServer(port) as server:
        started = host.request("login_begin", id=id, port=server.server_port)
        note(f"To log in to {id}, open this address in a browser:\n\n  {started['url']}\n")
        note("On another machine, it ends at a page that cannot load. Paste that page's address here.")
        if open_browser and has_display():
            threading.Thread(target=webbrowser.open, args=[started["url"]], daemon=True).start()
        if (address := server.wait(started["state"], _TIMEOUT_SECONDS)) is None:
            message = f"The login to {id} was not finished in {_TIMEOUT_SECONDS // 60} minutes."
            raise Refusal("login_failed", message, f"Run `keelson-mcp login {id}` again.")
    return dict(host.request("login_finish", id=id, address=address))
