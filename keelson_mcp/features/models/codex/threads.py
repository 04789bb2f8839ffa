"""Opens the Codex thread for a turn: a new one, a resumed one, or a new one with an earlier history."""

import asyncio
import hashlib
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from keelson_mcp.contract.json import Json, decode, encode
from keelson_mcp.contract.provider import Turn
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.features.models.codex.config import NO_ENVIRONMENT, confinement
from keelson_mcp.features.models.vendor import system_prompt

PREFIX = "mcp__"
"""Codex reserves this prefix, so the model sees the host's tools without it."""

Ask = Callable[[str, Json], Awaitable[Json]]


@dataclass(frozen=True)
class Thread:
    id: str
    model: str
    session: str


async def open_thread(ask: Ask, turn: Turn) -> Thread:
    """Resume the request's thread, or start one.

    A thread's tools and instructions are fixed when it starts, so a session includes their digest. A turn
    with different ones gets a new thread with the old thread's history.
    """
    fixed = {"dynamicTools": _tools(turn), "developerInstructions": system_prompt(turn) or None}
    digest = hashlib.sha256(encode(fixed)).hexdigest()[:16]
    effective = (await ask("config/read", {}))["config"]
    settings = confinement(effective) | {"model": turn.model, "modelProvider": effective["model_provider"]}
    earlier, _, earlier_digest = (turn.request.session or "").partition("/")
    history = None
    try:
        if earlier:
            path = (await ask("thread/read", {"threadId": earlier}))["thread"]["path"]
            history = None if earlier_digest == digest else await asyncio.to_thread(_history, path)
    except (Refusal, OSError, ValueError) as error:
        message = f"Codex cannot read this session: {error.message if isinstance(error, Refusal) else error}"
        raise Refusal("unknown_session", message, "Start with a fresh context.") from None
    if earlier_digest == digest:
        opened = await ask("thread/resume", settings | {"threadId": earlier, "excludeTurns": True})
    else:
        opened = await ask(
            "thread/start", settings | fixed | NO_ENVIRONMENT | {"experimentalRawEvents": True}
        )
    id = opened["thread"]["id"]
    if history:
        await ask("thread/inject_items", {"threadId": id, "items": history})
    return Thread(id, opened["model"], f"{id}/{digest}")


def _tools(turn: Turn) -> list[Json]:
    tools = [
        {
            "type": "function",
            "name": tool["name"].removeprefix(PREFIX),
            "description": tool.get("description") or "",
            "inputSchema": tool["inputSchema"],
        }
        for tool in turn.toolbox.definitions
    ]
    about = "The host's tools. Only these reach files, commands and services."
    return [{"type": "namespace", "name": "keelson", "description": about, "tools": tools}] if tools else []


def _history(path: str) -> list[Json]:
    """What the model saw of a thread, without its instructions and tools."""
    items: list[Json] = []
    with open(path, "rb") as rollout:
        for line in rollout:
            match decode(line):
                case {"type": "response_item", "payload": item}:
                    items.append(item)
                case {"type": "compacted", "payload": {"replacement_history": list(summary)}}:
                    items = summary
    return [item for item in items if item.get("role") != "developer"]
