"""Opening the Codex thread that a turn runs in: a new one, an earlier one, or an earlier one's heir."""

import asyncio
import hashlib
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from keelson_mcp.contract.json import Json, decode, encode
from keelson_mcp.contract.provider import Turn
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.features.models.codex.config import NO_ENVIRONMENT, confinement
from keelson_mcp.features.models.vendor import briefing

PREFIX = "mcp__"
"""Codex keeps names that start so for itself, so the model sees ours without it."""

Ask = Callable[[str, Json], Awaitable[Json]]


@dataclass(frozen=True)
class Thread:
    id: str
    model: str
    session: str


async def open_thread(ask: Ask, turn: Turn) -> Thread:
    """A thread's tools and instructions are fixed at its start, so a session names those too. A turn
    that brings others gets a new thread, with the old one's history."""
    fixed = {"dynamicTools": _tools(turn), "developerInstructions": briefing(turn) or None}
    mark = hashlib.sha256(encode(fixed)).hexdigest()[:16]
    effective = (await ask("config/read", {}))["config"]
    settings = confinement(effective) | {"model": turn.model, "modelProvider": effective["model_provider"]}
    earlier, _, earlier_mark = (turn.request.session or "").partition("/")
    history = None
    try:
        if earlier:
            path = (await ask("thread/read", {"threadId": earlier}))["thread"]["path"]
            history = None if earlier_mark == mark else await asyncio.to_thread(_history, path)
    except (Refusal, OSError, ValueError) as error:
        message = f"Codex cannot read this session: {error.message if isinstance(error, Refusal) else error}"
        raise Refusal("unknown_session", message, "Start with a fresh context.") from None
    if earlier_mark == mark:
        opened = await ask("thread/resume", settings | {"threadId": earlier, "excludeTurns": True})
    else:
        opened = await ask(
            "thread/start", settings | fixed | NO_ENVIRONMENT | {"experimentalRawEvents": True}
        )
    id = opened["thread"]["id"]
    if history:
        await ask("thread/inject_items", {"threadId": id, "items": history})
    return Thread(id, opened["model"], f"{id}/{mark}")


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
    """What the model saw of a thread, less its instructions and tools."""
    items: list[Json] = []
    with open(path, "rb") as rollout:
        for line in rollout:
            match decode(line):
                case {"type": "response_item", "payload": item}:
                    items.append(item)
                case {"type": "compacted", "payload": {"replacement_history": list(summary)}}:
                    items = summary
    return [item for item in items if item.get("role") != "developer"]
