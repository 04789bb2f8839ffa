"""Decides which secrets are masked where."""

import logging
from collections.abc import Callable, Mapping
from typing import NamedTuple, cast

from keelson_mcp.contract.json import Json, encode
from keelson_mcp.contract.tool import Spec
from keelson_mcp.system.safe_regex import raw
from keelson_mcp.tools.redaction.masks import MASK, MIN_LENGTH, Mask
from keelson_mcp.tools.redaction.passwords import is_weak, passwords, without_passwords
from keelson_mcp.tools.redaction.script_passwords import outline, script_without_passwords
from keelson_mcp.tools.redaction.token_formats import Formats

MAX_PASSWORDS = 256
"""How many of the latest credentials in calls' arguments are masked where they come up again."""
MAX_PASSWORD_LENGTH = 8192
_NO_PATTERNS: Mapping[str, str] = {}


def recordable(spec: Spec | None, arguments: Json, *, stored: bool = False) -> Json:
    """A call's arguments, without its credentials and the values that its tool keeps out of every record.

    An approver must read a script's other literals. What is `stored` has only its outline.
    """
    if spec and spec.unrecorded:
        arguments = {key: MASK if key in spec.unrecorded else value for key, value in arguments.items()}
    if spec and "runs_scripts" in spec.traits and isinstance(code := arguments.get("code"), str):
        arguments = arguments | {"code": (outline if stored else script_without_passwords)(code, MASK)}
    return cast(Json, without_passwords(arguments, MASK)) if any(passwords(arguments)) else arguments


def credentials(arguments: Json) -> list[str]:
    """Those of a call's credentials that a `Redactor` can learn, the last one last."""
    found = [value for value in passwords(arguments) if MIN_LENGTH <= len(value) <= MAX_PASSWORD_LENGTH]
    return list(dict.fromkeys(reversed(found)))[:MAX_PASSWORDS][::-1]


class Masks(NamedTuple):
    """Each mask hides everything that the one before it does, and more."""

    results: Mask
    runs: Mask
    outbound: Mask
    records: Mask


class Redactor:
    """Keeps secrets out of what leaves the host, and out of what it writes down.

    Held secrets are the vault's. Suspected ones only look like credentials, so no client's result is altered
    for them. A weak secret of either kind is masked in records alone, since ordinary data holds it too.
    """

    def __init__(
        self,
        held: Callable[[], frozenset[str]],
        patterns: Callable[[], Mapping[str, str]] = lambda: _NO_PATTERNS,
    ) -> None:
        """Each function must return the same object until its value changes."""
        self._held, self._patterns = held, patterns
        self._known: frozenset[str] | None = None
        self._own = _NO_PATTERNS
        self._suspected: frozenset[str] = frozenset()
        self._passwords: dict[str, None] = {}
        self._masks = Masks(*[Mask(())] * 4)

    @property
    def secrets(self) -> frozenset[str]:
        return self._held() | self._suspected

    def suspect(self, value: str) -> None:
        if value not in self._suspected:
            self._suspected |= {value}
            self._known = None

    def learn(self, values: list[str]) -> None:
        """Remember a call's `credentials`, to mask them in records where a result or a log repeats them."""
        for value in values:
            if self._passwords.pop(value, True):
                self._known = None
            self._passwords[value] = None
            if len(self._passwords) > MAX_PASSWORDS:
                del self._passwords[next(iter(self._passwords))]

    def masks(self) -> Masks:
        held, own = self._held(), self._patterns()
        if held is not self._known or own is not self._own:
            known = held | self._suspected
            strong = {value for value in known if not is_weak(value)}
            outbound = Mask(strong, Formats(own, weak=False), lambda: self.outbound)
            self._masks = Masks(
                Mask(held & strong, None, lambda: self.results, for_callers=True),
                Mask(strong, None, lambda: self.runs),
                outbound,
                Mask((*known, *self._passwords), Formats(own), lambda: self.records, keys=outbound),
            )
            self._known, self._own = held, own
        return self._masks

    @property
    def results(self) -> Mask:
        """For whatever goes back to a caller."""
        return self.masks().results

    @property
    def runs(self) -> Mask:
        """For the values that a workflow's run stores and shows."""
        return self.masks().runs

    @property
    def outbound(self) -> Mask:
        """For what a provider's model, a policy or an approver acts on. No caller's arguments add to it."""
        return self.masks().outbound

    @property
    def records(self) -> Mask:
        """For the ledger and the logs."""
        return self.masks().records

    def record(self, value: object) -> bytes:
        """A value as the ledger may hold it."""
        return self.records.json(value, encode(value))

    def contains_secret(self, text: str) -> str | None:
        """The category of the first thing that no provider may see, such as `github`, or else `secret`."""
        spans = self.outbound.spans(raw(text))
        return (spans[0][2] or "secret") if spans else None


class MaskedFormatter(logging.Formatter):
    """Masks a log's whole entry, its traceback included."""

    def __init__(self, format: str, redactor: Redactor) -> None:
        super().__init__(format)
        self._redactor = redactor

    def format(self, record: logging.LogRecord) -> str:
        return self._redactor.records.apply(super().format(record))
