"""Runs a model's turn: chooses the provider, gives it tools, and monitors its stream."""

import asyncio
import logging
import os
import shutil
from collections.abc import Callable, Mapping
from dataclasses import replace
from pkgutil import resolve_name
from typing import Any

from keelson_mcp.contract.provider import TIERS, Event, Notice, Provider, Reply, Request, Turn
from keelson_mcp.contract.refusal import Refusal, nearest
from keelson_mcp.contract.tool import Call
from keelson_mcp.core import Core
from keelson_mcp.features.models import model_names
from keelson_mcp.features.models.budgets import TokenAccount
from keelson_mcp.features.models.stream_monitor import StreamMonitor
from keelson_mcp.features.models.stub import Stub
from keelson_mcp.features.models.toolbox import TurnTools
from keelson_mcp.guardian.launch import search_path_of
from keelson_mcp.settings.providers import ProviderEntry
from keelson_mcp.settings.variables import variables

_KINDS = {
    "claude": "claude.provider:Claude",
    "codex": "codex.provider:Codex",
    "copilot": "copilot.provider:Copilot",
    "gateway": "openai_api.provider:Gateway",
    "pi": "pi.provider:Pi",
}
logger = logging.getLogger(__name__)


class Providers:
    def __init__(self, core: Core) -> None:
        self._core = core
        self._embedded = {provider.id: provider for provider in core.extra_providers}
        self._made: dict[str, tuple[ProviderEntry, Provider]] = {}

    def provider_for(self, wanted: str | None) -> str:
        """The wanted provider's id.

        The default is the one marked so, or else the first, but never the stub.
        """
        entries = self._core.settings.config.providers
        known = [*sorted(entries, key=lambda id: not entries[id].default), *self._embedded]
        if wanted is None and not known:
            remedy = (
                "Add one, as in `keelson-mcp provider add claude`; see `keelson-mcp provider add --help`."
            )
            raise Refusal("no_provider", "No model provider is set up.", remedy)
        if wanted not in (None, "stub", *known):
            remedy = nearest(str(wanted), known) or f"Run `keelson-mcp provider add {str(wanted)[:100]}`."
            raise Refusal("unknown_provider", f"There is no provider {str(wanted)[:100]!r}.", remedy)
        return wanted or known[0]

    def tier_for(self, model: str, id: str, written_for: str | None) -> str | None:
        """The tier of `id` that replaces a model meant for another provider, which need not be set up."""
        entries = self._core.settings.config.providers
        if id not in entries:
            return None
        kind = entries[written_for].kind if written_for in entries else written_for
        return model_names.tier_for(model, entries[id], kind)

    async def _provider(self, id: str) -> Provider:
        if (entry := self._core.settings.config.providers.get(id)) is None:
            return self._embedded.get(id) or Stub()
        if id not in self._made or self._made[id][0] != entry:
            self._made[id] = entry, await self._make(id, entry)
        return self._made[id][1]

    async def _make(self, id: str, entry: ProviderEntry) -> Any:
        # Import in a thread, since an SDK can take a second to load.
        kind = await asyncio.to_thread(resolve_name, f"{__package__}.{_KINDS[entry.kind]}")
        return kind(id, entry, self._core)

    async def check(self, id: str, env: Mapping[str, str]) -> str:
        """Check a provider as far as is possible without a turn. Raises `Refusal`."""
        if check := getattr(await self._provider(id), "check", None):
            return str(await check(env))
        await self._check_key(id, env)
        return f"{id} is set up. `keelson-mcp provider test {id}` tries its program and its login."

    async def _check_key(self, id: str, env: Mapping[str, str]) -> None:
        for variable in variables(self._core.settings.config.providers[id].api_key or ""):
            if variable.kind == "secret":
                await self._core.vault.get(variable.name, env)

    async def check_installed(self, id: str, env: Mapping[str, str]) -> None:
        """Check that its SDK, key and program are there. It sends and starts nothing. Raises `Refusal`."""
        if (entry := self._core.settings.config.providers.get(id)) is None:
            return
        await self._provider(id)
        await self._check_key(id, env)
        program = entry.command or ("pi" if entry.kind == "pi" else None)  # The others come with their SDKs.
        if program is None or "PATH" in entry.env or any(variables(program)):
            return
        if not shutil.which(os.path.expanduser(program), path=":".join(search_path_of(env))):
            message = f"The provider {id} runs {program}, which is not on the caller's PATH."
            raise Refusal("command_not_found", message, "Install it, or give its full path as `command`.")

    async def needs_chat(self, id: str, entry: ProviderEntry, env: Mapping[str, str]) -> bool:
        """Whether a new entry that names no protocol should say `chat`."""
        if entry.kind != "gateway" or "protocol" in entry.model_fields_set:
            return False
        keyless = entry.model_copy(update={"api_key": None})  # It is not in the vault yet.
        gateway = await self._make(id, keyless)
        return bool(await gateway.hides_cuts(env))

    def _record_notice(self, notice: Notice, call: Call, provider: str) -> None:
        try:
            self._core.ledger.event(
                f"turn.{notice.code}",
                actor=f"model:{provider}",
                project=call.caller.project_id,
                trace=call.trace,
                parent=call.intent or call.parent,
                payload=self._core.redactor.record({"text": notice.text}),
            )
        except Refusal as refusal:
            logger.error("A turn's notice is not in the ledger: %s", refusal)

    def _model(self, id: str, request: Request) -> str | None:
        wanted = request.model_by_provider.get(id, request.model)
        if (entry := self._core.settings.config.providers.get(id)) is None:
            return wanted
        tiered = next((model for tier, model in entry.tiers.items() if tier == wanted), entry.model)
        return tiered if wanted in (None, "auto", *TIERS) else wanted

    async def run(self, request: Request, on_event: Callable[[Event], None] | None = None) -> Reply:
        core = self._core
        await core.settings.refresh()
        id = self.provider_for(request.provider)
        provider, mask = await self._provider(id), core.redactor.outbound
        request = replace(
            request,
            prompt=mask.apply(request.prompt),
            system=mask.apply(request.system),
            session=_own_session(id, request.session),
        )
        account = TokenAccount(core.db, core.settings.config.budgets, request, id)
        account.check(starting=True)

        def forward(event: Event) -> None:
            if isinstance(event, Notice):
                self._record_notice(event, request.call, id)
            if on_event:
                on_event(event)

        monitor = StreamMonitor(request.idle_seconds, core.redactor, account, forward)
        toolbox = TurnTools(core, request, id, monitor)
        await toolbox.load()
        try:
            end = await monitor.follow(provider, Turn(request, self._model(id, request), toolbox))
        except Refusal as refusal:
            mask = core.redactor.records
            raise Refusal(refusal.code, mask.apply(refusal.message), mask.apply(refusal.remedy)) from None
        return Reply(end.text, id, end.session and f"{id}:{end.session}", monitor.uses, monitor.notices)


def _own_session(provider: str, session: str | None) -> str | None:
    if session is None:
        return None
    began_with, _, own = session.partition(":")
    if began_with != provider:
        message = f"A session of {began_with} cannot be resumed with {provider}."
        raise Refusal("foreign_session", message, "Use one provider, or a fresh context.")
    return own
