"""The operator's credential in a browser: a one-time ticket from the CLI, exchanged for a token.

Only their hashes are kept, and only in memory, so a restart invalidates them.
"""

import hashlib
import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass

from keelson_mcp.contract.caller import Caller
from keelson_mcp.contract.refusal import Refusal

PREFIX = "viewer_"
TICKET_SECONDS = 120
IDLE_SECONDS = 12 * 3600
MAX_LOGINS = 64
_AGAIN = "Run `keelson-mcp ui` for a new link."


@dataclass
class _Login:
    caller: Caller
    expires: float


class LoginTickets:
    """`release` is called with a viewer's caller when its ticket or token expires."""

    def __init__(self, release: Callable[[Caller], None]) -> None:
        self._release = release
        self._tickets: dict[bytes, _Login] = {}
        self._tokens: dict[bytes, _Login] = {}

    def admit(self, ticket: str, operator: Caller) -> None:
        """The first browser to redeem this ticket gets the operator's project and environment."""
        caller = Caller("operator", "viewer", operator.project, operator.env)
        self._tickets[_hash(ticket)] = _Login(caller, time.time() + TICKET_SECONDS)
        self._expire()

    def redeem(self, ticket: str) -> str:
        self._expire()
        if (found := self._tickets.pop(_hash(ticket), None)) is None:
            raise Refusal("unauthorized", "This link has been used, or has expired.", _AGAIN)
        token = PREFIX + secrets.token_hex(32)
        self._tokens[_hash(token)] = _Login(found.caller, time.time() + IDLE_SECONDS)
        return token

    def holder(self, token: str) -> Caller:
        self._expire()
        if (found := self._tokens.get(_hash(token))) is None:
            raise Refusal("unauthorized", "This viewer's session has ended.", _AGAIN)
        found.expires = time.time() + IDLE_SECONDS
        return found.caller

    def _expire(self) -> None:
        # This uses the wall clock, which keeps running while a laptop sleeps.
        for logins in (self._tickets, self._tokens):
            for digest, found in sorted(logins.items(), key=lambda item: item[1].expires):
                if found.expires < time.time() or len(logins) > MAX_LOGINS:
                    self._release(logins.pop(digest).caller)


def _hash(credential: str) -> bytes:
    return hashlib.sha256(credential.encode(errors="replace")).digest()
