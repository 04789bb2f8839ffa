"""Operator commands for providers: add, list, remove and test."""

import asyncio
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from pydantic import ValidationError

from keelson_mcp.contract.json import Json
from keelson_mcp.contract.provider import Event, Request, Usage
from keelson_mcp.contract.refusal import Refusal, nearest
from keelson_mcp.contract.rib import Rib, RibContext
from keelson_mcp.core import Core
from keelson_mcp.settings.config import Config
from keelson_mcp.settings.loader import read_config
from keelson_mcp.settings.providers import ProviderEntry

if TYPE_CHECKING:
    from keelson_mcp.features.models.turns import Providers

TEST_PROMPT = "Reply with the one word: ready"
TEST_SECONDS = 300
_LLAMA_CPP = 'It is llama.cpp, whose Responses hides a cut answer, so the entry says `protocol = "chat"`.'


def _check(id: str, entry: Json) -> ProviderEntry:
    """Validate an entry by itself, before anything is stored."""
    try:
        return Config.model_validate({"providers": {id: entry}}).providers[id]
    except ValidationError as error:
        first = error.errors()[0]
        key = "".join(f"{step}: " for step in first["loc"][2:3] if step != "[key]")
        message = (
            f"The provider {id[:60]} cannot be added: {key}{first['msg'].removeprefix('Value error, ')}."
        )
        raise Refusal("bad_arguments", message, "See `keelson-mcp provider add --help`.") from None


def declare(admin: Rib, core: Core, providers: Callable[[], "Providers"]) -> None:
    settings, vault, path, config_lock = core.settings, core.vault, core.home.config, asyncio.Lock()

    @admin.tool(operator_only=True, unrecorded=["key", "base_url"])
    async def add_provider(
        ctx: RibContext, id: str, entry: Json, base_url: str | None = None, key: str | None = None
    ) -> Json:
        """Write a provider's entry to the config, and its key to the vault."""
        from keelson_mcp.settings import editing

        secret = None if key is None else f"provider_{id}"
        unrecorded = {"base_url": base_url, "api_key": secret and f"${{secret:{secret}}}"}
        entry = entry | {name: value for name, value in unrecorded.items() if value is not None}
        notices = []
        if await providers().needs_chat(id, _check(id, entry), ctx.caller.env):
            entry["protocol"] = "chat"
            notices.append(_LLAMA_CPP)
        async with config_lock:
            if id in (others := read_config(path).providers):
                remedy = f"Choose another id, or run `keelson-mcp provider remove {id}` first."
                raise Refusal("provider_exists", f"{path} already has a provider {id!r}.", remedy)
            if secret and key is not None:
                await vault.set(secret, key, ctx.caller.env)
            former = [other for other in others if others[other].default and entry.get("default")]
            edits: list[editing.Edit] = [(("providers", other, "default"), None) for other in former]
            await asyncio.to_thread(editing.put_all, path, [*edits, (("providers", id), entry)])
            settings.reload()
        is_default = providers().provider_for(None) == id
        return {"id": id, "config": str(path), "secret": secret, "default": is_default, "notices": notices}

    @admin.tool(operator_only=True, read_only=True)
    async def list_providers(ctx: RibContext) -> Json:
        """List the providers in the config."""
        entries, shown = settings.config.providers, {"kind", "model", "tiers", "base_url"}
        return {
            "providers": [
                {"id": id, "default": id == providers().provider_for(None)}
                | entry.model_dump(include=shown)
                | {"protocol": entry.protocol if entry.kind == "gateway" else None}
                for id, entry in entries.items()
            ]
        }

    @admin.tool(operator_only=True)
    async def remove_provider(ctx: RibContext, id: str) -> Json:
        """Take a provider out of the config. Its key stays in the vault."""
        from keelson_mcp.settings import editing

        async with config_lock:
            if id not in (known := read_config(path).providers):
                remedy = nearest(id, known) or "`keelson-mcp provider list` lists them."
                raise Refusal("unknown_provider", f"{path} has no provider {id[:100]!r}.", remedy)
            await asyncio.to_thread(editing.put, path, ("providers", id), None)
            settings.reload()
        return {"id": id, "kept": secret if (secret := f"provider_{id}") in vault.names() else None}

    @admin.tool(operator_only=True, capabilities=["network"], timeout=TEST_SECONDS)
    async def test_provider(ctx: RibContext, id: str | None = None, model: str | None = None) -> Json:
        """Run one short turn, with no tools."""
        events: list[Event] = []
        request = Request(
            TEST_PROMPT, ctx.call, provider=id, model=model, allowed_tools=(), labels={"source": "test"}
        )
        began = time.monotonic()
        reply = await providers().run(request, events.append)
        spent = [event for event in events if isinstance(event, Usage)]
        if not reply.text.strip():
            raise Refusal("blank_reply", f"The model of {reply.provider} gave a blank reply.")
        return {
            "id": reply.provider,
            "model": spent[-1].model if spent else None,
            "text": reply.text,
            "seconds": round(time.monotonic() - began, 2),
            "input": sum(usage.input + usage.cache_read + usage.cache_write for usage in spent),
            "output": sum(usage.output for usage in spent),
            "notices": [notice.text for notice in reply.notices],
        }
