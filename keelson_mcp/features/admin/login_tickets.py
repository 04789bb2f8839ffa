"""The operator's credential in a browser: a one-time ticket from the CLI, exchanged for a token.

Both live in memory alone, by their hashes, so a restart ends them.
"""

import hashlib
import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from keelson_mcp.contract.caller import Caller
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.contract.rib import Rib, RibContext
from keelson_mcp.core import Core

PREFIX = "viewer_"
TICKET_SECONDS = 120
IDLE_SECONDS = 12 * 3600
MAX_PASSES = 64
_AGAIN = "Run `keelson-mcp ui` for a new link."


@dataclass
class _Pass:
    caller: Caller
    expires: float


class LoginTickets:
    """`release` ends whatever was kept for a viewer whose token is gone."""

    def __init__(self, release: Callable[[Caller], None]) -> None:
        self._release = release
        self._tickets: dict[bytes, _Pass] = {}
        self._tokens: dict[bytes, _Pass] = {}

    def admit(self, ticket: str, operator: Caller) -> None:
        """Whoever shows this ticket first acts in the operator's project and environment."""
        caller = Caller("operator", "viewer", operator.project, operator.env)
        self._tickets[_hash(ticket)] = _Pass(caller, time.time() + TICKET_SECONDS)
        self._sweep()

    def redeem(self, ticket: str) -> str:
        self._sweep()
        if (found := self._tickets.pop(_hash(ticket), None)) is None:
            raise Refusal("unauthorized", "This link has been used, or has expired.", _AGAIN)
        token = PREFIX + secrets.token_hex(32)
        self._tokens[_hash(token)] = _Pass(found.caller, time.time() + IDLE_SECONDS)
        return token

    def holder(self, token: str) -> Caller:
        self._sweep()
        if (found := self._tokens.get(_hash(token))) is None:
            raise Refusal("unauthorized", "This viewer's session has ended.", _AGAIN)
        found.expires = time.time() + IDLE_SECONDS
        return found.caller

    def _sweep(self) -> None:
        # By the wall clock, which goes on while a laptop sleeps.
        for passes in (self._tickets, self._tokens):
            for digest, found in sorted(passes.items(), key=lambda item: item[1].expires):
                if found.expires < time.time() or len(passes) > MAX_PASSES:
                    self._release(passes.pop(digest).caller)


def _hash(credential: str) -> bytes:
    return hashlib.sha256(credential.encode(errors="replace")).digest()


def declare(rib: Rib, passes: LoginTickets, core: Core) -> None:
    @rib.tool(operator_only=True, unrecorded=["ticket"])
    async def viewer_open(ctx: RibContext, ticket: Annotated[str, Field(min_length=32)]) -> str:
        """Honour a ticket, and say where. The CLI makes it, so that the recorded result need not hold it."""
        if core.http.url is None:
            remedy = core.http.error or f"Set `enabled = true` under [http] in {core.home.config}."
            raise Refusal("no_http", "The viewer needs the host's HTTP port.", remedy)
        passes.admit(ticket, ctx.caller)
        return core.http.url
