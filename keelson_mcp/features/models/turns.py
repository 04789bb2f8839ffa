"""The one way to run a model's turn: choose the provider, lend it tools, and watch its stream."""

import asyncio
import logging
from collections.abc import Callable, Mapping
from dataclasses import replace
from importlib import import_module

from keelson_mcp.contract.provider import TIERS, Event, Notice, Provider, Reply, Request, Turn
from keelson_mcp.contract.refusal import Refusal, nearest
from keelson_mcp.contract.tool import Call
from keelson_mcp.core import Core
from keelson_mcp.features.models.budgets import TokenAccount
from keelson_mcp.features.models.stream_monitor import StreamMonitor
from keelson_mcp.features.models.stub import Stub
from keelson_mcp.features.models.toolbox import TurnTools
from keelson_mcp.settings.providers import ProviderEntry
from keelson_mcp.settings.variables import variables

_PACKAGES = {"gateway": "openai_api"}
logger = logging.getLogger(__name__)


class Providers:
    """Each kind of provider is a package beside this module, with `make(id, entry, core) -> Provider`."""

    def __init__(self, core: Core) -> None:
        self._core = core
        self._given = {provider.id: provider for provider in core.extra_providers}
        self._made: dict[str, tuple[ProviderEntry, Provider]] = {}

    def provider_for(self, wanted: str | None) -> str:
        """By default the one marked so, else the first. The stub is never a default."""
        entries = self._core.settings.config.providers
        known = [*sorted(entries, key=lambda id: not entries[id].default), *self._given]
        if wanted is None and not known:
            remedy = (
                "Add one, as in `keelson-mcp provider add claude`; see `keelson-mcp provider add --help`."
            )
            raise Refusal("no_provider", "No model provider is set up.", remedy)
        if wanted not in (None, "stub", *known):
            remedy = nearest(str(wanted), known) or f"Run `keelson-mcp provider add {str(wanted)[:100]}`."
            raise Refusal("unknown_provider", f"There is no provider {str(wanted)[:100]!r}.", remedy)
        return wanted or known[0]

    async def _provider(self, id: str) -> Provider:
        if (entry := self._core.settings.config.providers.get(id)) is None:
            return self._given.get(id) or Stub()
        if id not in self._made or self._made[id][0] != entry:
            module = await asyncio.to_thread(
                import_module, f"{__package__}.{_PACKAGES.get(entry.kind, entry.kind)}"
            )
            self._made[id] = entry, module.make(id, entry, self._core)
        return self._made[id][1]

    async def examine(self, id: str, env: Mapping[str, str]) -> str:
        """What can be told of a provider without a turn. Raises `Refusal`."""
        if examine := getattr(await self._provider(id), "examine", None):
            return str(await examine(env))
        for variable in variables(self._core.settings.config.providers[id].api_key or ""):
            if variable.kind == "secret":
                await self._core.vault.get(variable.name, env)
        return f"{id} is set up. `keelson-mcp provider test {id}` tries its program and its login."

    async def needs_chat(self, id: str, entry: ProviderEntry, env: Mapping[str, str]) -> bool:
        """Whether a new entry that names no protocol should say `chat`."""
        if entry.kind != "gateway" or "protocol" in entry.model_fields_set:
            return False
        module = await asyncio.to_thread(import_module, "keelson_mcp.features.models.openai_api")
        keyless = entry.model_copy(update={"api_key": None})  # It is not in the vault yet.
        return bool(await module.make(id, keyless, self._core).hides_cuts(env))

    def _note(self, notice: Notice, call: Call, provider: str) -> None:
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

        def hear(event: Event) -> None:
            if isinstance(event, Notice):
                self._note(event, request.call, id)
            if on_event:
                on_event(event)

        watch = StreamMonitor(request.idle_seconds, core.redactor, account, hear)
        toolbox = TurnTools(request, id, self._core.executor, watch)
        await toolbox.gather(self._core.registry)
        try:
            end = await watch.follow(provider, Turn(request, self._model(id, request), toolbox))
        except Refusal as refusal:
            mask = core.redactor.records
            raise Refusal(refusal.code, mask.apply(refusal.message), mask.apply(refusal.remedy)) from None
        return Reply(end.text, id, end.session and f"{id}:{end.session}", watch.uses, watch.notices)


def _own_session(provider: str, session: str | None) -> str | None:
    if session is None:
        return None
    began_with, _, own = session.partition(":")
    if began_with != provider:
        message = f"A session of {began_with} cannot go on with {provider}."
        raise Refusal("foreign_session", message, "Use one provider, or a fresh context.")
    return own
