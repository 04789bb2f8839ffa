"""A node's `memory` and `notebook` blocks. A fault in them warns, and never fails the node."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain

from keelson_mcp.contract.memory import MAX_QUERY, MAX_RECALLED, Memories
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.features.workflows.format.substitution import substitute
from keelson_mcp.features.workflows.node_context import NodeContext

_MAX_DAYS = 36_500


async def recalled(memories: Callable[[], Memories], step: NodeContext) -> NodeContext:
    """The step, with what its `recall` finds among its values."""
    if step.node.memory is None or (recall := step.node.memory.recall) is None:
        return step
    entities = chain.from_iterable(recall.entities.model_dump().values()) if recall.entities else ()
    query = " ".join(substitute(text, step.values) for text in (recall.query, *entities)).strip()
    limit, days = (recall.limits.maxItems, recall.limits.recencyDays) if recall.limits else (None, None)
    with _warning(step, "memory.recall"):
        if not query:
            raise Refusal("bad_arguments", "Its query is empty.")
        found = await memories().use(
            step.call,
            "recall",
            query=query[:MAX_QUERY],
            limit=limit and min(limit, MAX_RECALLED),
            days=days and min(days, _MAX_DAYS),
        )
        values = replace(step.values, recall={"items": found["items"], "trace": step.call.trace})
        return replace(step, values=values)
    return step


async def write_back(
    memories: Callable[[], Memories], step: NodeContext, output: str, *, succeeded: bool
) -> None:
    node = step.node
    values = replace(step.values, outputs={**step.values.outputs, node.id: output})
    if node.memory and (back := node.memory.writeback) and (succeeded or back.on == "always"):
        parts = dict.fromkeys(substitute(text, values).strip() for text in (back.summary, back.content))
        cited = (filter(None, (ref.kind, ref.uri, ref.title, ref.sourceTimestamp)) for ref in back.sourceRefs)
        with _warning(step, "memory.writeback"):
            await memories().use(
                step.call,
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
        with _warning(step, "notebook"):
            await memories().use(step.call, "note", text=substitute(notebook.append, values), section=section)


async def system_prompt(memories: Callable[[], Memories], step: NodeContext, own: str | None) -> str | None:
    """The notebook and the promoted entries, then the node's own prompt."""
    briefing = ""
    with _warning(step, "The notebook"):
        briefing = await memories().briefing(step.call)
    return "\n\n".join(filter(None, (briefing, own))) or None


@contextmanager
def _warning(step: NodeContext, what: str) -> Iterator[None]:
    try:
        yield
    except Refusal as refusal:
        step.say("warning", f"{what} was skipped. {refusal}")
