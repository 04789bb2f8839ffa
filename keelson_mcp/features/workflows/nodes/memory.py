"""Runs a node's `memory` and `notebook` blocks. A failure in them is only a warning."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain
from typing import Any, Literal

from keelson_mcp.contract.json import Json
from keelson_mcp.contract.memory import MAX_QUERY, MAX_RECALLED
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.features.memory.feature import MemoryFeature
from keelson_mcp.features.workflows.format.substitution import substitute
from keelson_mcp.features.workflows.node_context import NodeContext

_MAX_DAYS = 36_500


async def with_recall(ctx: NodeContext) -> NodeContext:
    """Return the context, with the results of the node's `recall` added to its values."""
    if ctx.node.memory is None or (recall := ctx.node.memory.recall) is None:
        return ctx
    entities = chain.from_iterable(recall.entities.model_dump().values()) if recall.entities else ()
    query = " ".join(substitute(text, ctx.values) for text in (recall.query, *entities)).strip()
    limit, days = (recall.limits.maxItems, recall.limits.recencyDays) if recall.limits else (None, None)
    with _warn_on_refusal(ctx, "memory.recall"):
        if not query:
            raise Refusal("bad_arguments", "Its query is empty.")
        limit, days = limit and min(limit, MAX_RECALLED), days and min(days, _MAX_DAYS)
        found = await _use(ctx, "recall", query=query[:MAX_QUERY], limit=limit, days=days)
        values = replace(ctx.values, recall={"items": found["items"], "trace": ctx.call.trace})
        return replace(ctx, values=values)
    return ctx


async def write_back(ctx: NodeContext, output: str, *, succeeded: bool) -> None:
    node = ctx.node
    values = replace(ctx.values, outputs={**ctx.values.outputs, node.id: output})
    if node.memory and (back := node.memory.writeback) and (succeeded or back.on == "always"):
        parts = dict.fromkeys(substitute(text, values).strip() for text in (back.summary, back.content))
        cited = (filter(None, (ref.kind, ref.uri, ref.title, ref.sourceTimestamp)) for ref in back.sourceRefs)
        with _warn_on_refusal(ctx, "memory.writeback"):
            await _use(
                ctx,
                "remember",
                text="\n\n".join(parts),
                type=back.type,
                scope="project",
                sources=[substitute(" ".join(words), values) for words in cited] or None,
                confidence=back.confidence,
                stale_days=back.staleAfterDays and min(back.staleAfterDays, _MAX_DAYS),
            )
    if (notebook := node.notebook) and (succeeded or notebook.on == "always"):
        section = notebook.section and substitute(notebook.section, values)
        with _warn_on_refusal(ctx, "notebook"):
            await _use(ctx, "note", text=substitute(notebook.append, values), section=section)


async def system_prompt(ctx: NodeContext, own: str | None) -> str | None:
    """The notebook and the promoted entries, then the node's own prompt."""
    briefing = ""
    with _warn_on_refusal(ctx, "The notebook"):
        if memory := ctx.core.features.get(MemoryFeature):
            briefing = await memory.client.briefing(ctx.call)
    return "\n\n".join(filter(None, (briefing, own))) or None


async def _use(ctx: NodeContext, tool: Literal["remember", "recall", "note"], **arguments: Any) -> Json:
    return await ctx.core.features[MemoryFeature].client.use(ctx.call, tool, **arguments)


@contextmanager
def _warn_on_refusal(ctx: NodeContext, what: str) -> Iterator[None]:
    try:
        yield
    except Refusal as refusal:
        ctx.report("warning", f"{what} was skipped. {refusal}")
