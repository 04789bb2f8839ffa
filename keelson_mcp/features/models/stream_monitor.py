"""Reads one provider's stream. It enforces the idle timeout and the budgets, and masks secrets."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Callable, Iterator
from dataclasses import replace
from typing import cast

from keelson_mcp.contract.provider import (
    Event,
    Finished,
    Notice,
    Provider,
    Text,
    Thinking,
    ToolStart,
    ToolUse,
    Turn,
    Usage,
)
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.features.models.budgets import TokenAccount
from keelson_mcp.tools.redaction.masks import MaskedStream
from keelson_mcp.tools.redaction.redactor import Redactor


class StreamMonitor:
    def __init__(
        self, seconds: float, redactor: Redactor, account: TokenAccount, on_event: Callable[[Event], None]
    ) -> None:
        self.uses: list[ToolUse] = []
        self.notices: list[Notice] = []
        self._seconds, self._redactor, self._account = seconds, redactor, account
        self._on_event = on_event
        self._streams: dict[type[Text | Thinking], MaskedStream] = {
            Text: redactor.results.stream(),
            Thinking: redactor.results.stream(),
        }
        self._limit: asyncio.Timeout | None = None
        self._stopped: Refusal | None = None
        self._over_budget: Refusal | None = None
        self._calls = 0
        self._unreported = True
        """Whether the model has a request whose usage has not come yet."""

    def emit(self, event: Event) -> None:
        if isinstance(event, Text | Thinking):
            if text := self._streams[type(event)].feed(event.text):
                self._on_event(type(event)(text))
            return
        if isinstance(event, Usage):
            self._spend(event)
        elif not isinstance(event, Notice):  # A notice can arrive in the middle of a word.
            self._flush()
        mask = self._redactor.results
        if isinstance(event, ToolStart):
            event = replace(event, arguments=mask.apply(event.arguments))
        elif isinstance(event, ToolUse):
            self._unreported |= not self._calls  # The last result goes back in a new request.
            self.uses.append(event := replace(event, arguments=mask.apply(event.arguments)))
        elif isinstance(event, Notice):
            self.notices.append(event := replace(event, text=mask.apply(event.text)))
        self._on_event(event)

    def _spend(self, usage: Usage) -> None:
        """Record usage, and stop the turn at the second request over a budget.

        The request that exceeds a budget may still answer. The next one must end the turn, because a vendor's
        program can keep making requests with no call that the host sees, as when its model invents a tool.
        """
        self._account.record(usage)
        self._unreported = False
        if self._over_budget:
            self.stop(self._over_budget)
        try:
            self._account.check()
        except Refusal as refusal:
            self._over_budget = refusal

    def _count_abandoned_request(self, turn: Turn) -> None:
        """Providers report tokens only as a request ends, so this one is counted with none."""
        if self._unreported:
            self._account.record(Usage(turn.model or "unknown"))

    def _flush(self) -> None:
        for kind, stream in self._streams.items():
            if text := stream.finish():
                self._on_event(kind(text))

    def stop(self, reason: Refusal) -> None:
        """End the turn. Any task may call this."""
        self._stopped = self._stopped or reason
        self._reschedule()

    def refusal(self) -> Refusal | None:
        """Why no tool may be called now, if so. Each result costs another request, so budgets apply here."""
        try:
            self._account.check()
        except Refusal as refusal:
            self.stop(refusal)
        return self._stopped

    @contextlib.contextmanager
    def busy(self) -> Iterator[None]:
        """Suspend the idle timeout while a tool runs or waits for approval."""
        self._calls += 1
        self._reschedule()
        try:
            yield
        finally:
            self._calls -= 1
            self._reschedule()

    def _reschedule(self) -> None:
        if self._limit is not None and not self._limit.expired():
            now = asyncio.get_running_loop().time()
            self._limit.reschedule(now if self._stopped else None if self._calls else now + self._seconds)

    async def follow(self, provider: Provider, turn: Turn) -> Finished:
        events = cast(AsyncGenerator[Event, None], provider.stream(turn))
        limit = asyncio.timeout(self._seconds)
        try:
            async with contextlib.aclosing(events), limit as self._limit:
                async for event in events:
                    if self._stopped:
                        if isinstance(event, Usage):
                            self.emit(event)
                        raise self._stopped
                    if isinstance(event, Finished):
                        self.emit(event := replace(event, text=self._redactor.results.apply(event.text)))
                        return event
                    self._reschedule()
                    self.emit(event)
        except asyncio.CancelledError:
            self._count_abandoned_request(turn)
            raise
        except TimeoutError:
            if not limit.expired():
                raise
            if not self._stopped:
                self._count_abandoned_request(turn)
            silent = f"The turn timed out: {provider.id} was silent for {self._seconds:g} s."
            raise self._stopped or Refusal("timeout", silent) from None
        finally:
            self._limit = None
        raise Refusal("turn_cut_short", f"The stream from {provider.id} ended before the turn did.")
