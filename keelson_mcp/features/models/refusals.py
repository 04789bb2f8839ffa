"""The refusals that several kinds of provider have in common."""

import re
from importlib.util import find_spec

from keelson_mcp.contract.provider import Turn
from keelson_mcp.contract.refusal import Refusal

MAX_QUOTED = 600
"""How much of a vendor's error text is quoted."""
_LOST_SESSION = re.compile("No conversation found with session|Session not found")


def lost_session(id: str) -> Refusal:
    message = f"The provider {id} no longer has this session."
    return Refusal("unknown_session", message, "Start with a fresh context.")


def refuse_options(id: str, turn: Turn) -> None:
    if options := " or ".join(turn.request.options):
        message = f"The provider {id} cannot honour {options}."
        raise Refusal("unsupported_option", message, "Remove that, or use a provider of the kind claude.")


def failure(id: str, text: str, status: int | None, login: str) -> Refusal:
    """The refusal for a turn that the vendor's program gave up on. `login` says how to sign in."""
    text = text.strip()[:MAX_QUOTED]
    if _LOST_SESSION.search(text):
        return lost_session(id)
    if status in (401, 403):
        return Refusal("not_logged_in", f"The provider {id} is not logged in: {text}", login)
    if status == 429:
        return Refusal("rate_limited", f"The provider {id} is over its limit: {text}", "Try again later.")
    remedy = f"Try again, or check it with `keelson-mcp provider test {id}`."
    return Refusal("provider_failed", f"The provider {id} failed: {text}", remedy)


def require_sdk(kind: str, *modules: str) -> None:
    if not all(map(find_spec, modules)):
        message = f"A provider of the kind {kind} needs its SDK, which is not installed."
        install = f"uv tool install --force '.[{kind}]'"
        remedy = f"In keelson-mcp's checkout, run `{install}`, then `keelson-mcp stop`."
        raise Refusal("missing_sdk", message, remedy)
