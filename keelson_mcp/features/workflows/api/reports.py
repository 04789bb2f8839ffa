"""Formats a run: in full for programs, and within a size budget for models."""

import os
from collections import Counter
from typing import TYPE_CHECKING, Any

from keelson_mcp.contract.json import Json, structured_result, text_result, to_text
from keelson_mcp.contract.refusal import Refusal, nearest
from keelson_mcp.features.workflows.api import artifacts

if TYPE_CHECKING:
    from keelson_mcp.features.workflows.engine.views import NodeView, RunView

PAGE = 10_000
"""Characters. Codex cuts a result at about 12,000."""
MAX_NODES = 60
MAX_FAILED_ITEMS = 5
RESULT, INPUTS = "$result", "$inputs"
"""What `status` takes in place of a node's id, for the run's result and its inputs."""
_NOTABLE = ("failed", "paused", "running", "cancelled")


def result_of(run: "RunView") -> Any:
    """What the workflow `returns`, else the output of the last node that succeeded and has no dependent."""
    if run.result is not None or run.status != "succeeded":
        return run.result
    done = [node for node in run.nodes if node.passed]
    used = {other for node in done for other in node.depends_on}
    return next((node.output for node in reversed(done) if node.id not in used), "")


def inputs_of(run: "RunView") -> Json:
    return dict(run.inputs) | ({"ARGUMENTS": run.arguments} if run.arguments else {})


def failure_message(run: "RunView") -> str:
    """Describe why a run failed or was cancelled."""
    return f"The run {run.id} of {run.workflow}: {run.error}"


def summary(run: "RunView") -> Json:
    despite = {"despite": list(run.despite[:MAX_NODES])} if run.despite else {}
    return {"id": run.id, "workflow": run.workflow, "status": run.status} | despite


def in_full(run: "RunView") -> Json:
    parts = {"pauses": [vars(pause) for pause in run.pauses], "nodes": [*map(_whole, run.nodes)]}
    return vars(run) | parts | {"result": result_of(run)}


def _whole(node: "NodeView") -> Json:
    if not (items := node.items):
        return vars(node)
    listed = [vars(item) | {"label": abridged(item.value)} for item in items.listed]
    return vars(node) | {"items": vars(items) | {"summary": items.summary, "listed": listed}}


def abridged(value: str) -> str:
    """An item's value, for a label."""
    line = " ".join(value[:200].split())
    return line if len(value) <= 80 else f"{line[:79]}…"


def shortened(text: str, room: int, node: str) -> str:
    """Keep the start and the end of a long text, with a note on how to read the rest."""
    if len(text) <= room + 150:
        return text
    head, tail = text[: room // 2], text[len(text) - room // 2 :]
    rest = f'mcp__workflow__status with node="{node}", offset={len(head)} has them'
    return f"{head}\n[{len(text) - len(head) - len(tail)} characters left out: {rest}]\n{tail}"


def page(run: "RunView", name: str, offset: int) -> Json:
    """Part of one output, or of the question of a node that waits."""
    texts = {node.id: node.output for node in (*run.nodes, *run.listed_items)}
    texts |= {RESULT: _text(result_of(run)), INPUTS: to_text(inputs_of(run))}
    texts |= {pause.node: pause.message for pause in run.pauses}
    if name not in texts:
        raise Refusal("unknown_node", f"The run {run.id} has no node {name[:100]!r}.", nearest(name, texts))
    text = texts[name]
    offset = max(len(text) + offset, 0) if offset < 0 else offset
    end = offset + PAGE
    more = {"next_offset": end} if end < len(text) else {}
    return structured_result({"node": name, "length": len(text), "output": text[offset:end], **more})


def for_model(run: "RunView", *, failure: bool = False, under: str | None = None) -> Json:
    """An MCP result. Some clients show only its structured part, so that holds the links too."""
    value = summary(run)
    links = []
    for pause in run.pauses:
        files = {path: artifacts.uri_of(run, path) for path in artifacts.mentioned_in(run, pause.message)}
        links += [{"type": "resource_link", "name": path, "uri": uri} for path, uri in files.items()]
        asked = vars(pause) | {"message": shortened(pause.message, PAGE // 2, pause.node)}
        named = {"artifacts": [*map(artifacts.client_uri, files.values())]} if files else {}
        value.setdefault("pauses", []).append(asked | named)
    if len(text := _text(result := result_of(run))) > PAGE // 2:
        result = shortened(text, PAGE // 2, RESULT)
    listed = run.nodes if len(run.nodes) <= MAX_NODES else [n for n in run.nodes if n.status in _NOTABLE]
    room = PAGE // 2 // max(sum(bool(node.output) for node in listed[:MAX_NODES]), 1)
    given = to_text(inputs := inputs_of(run))
    rest = {
        "inputs": shortened(given, PAGE // 10, INPUTS) if len(given) > PAGE // 5 else inputs,
        "result": result,
        "error": run.error,
        "warnings": list(run.warnings),
        "notes": list(run.notes),
        "nodes": [_node(node, room) for node in listed[:MAX_NODES]],
        "too_many_to_list": run.nodes[MAX_NODES:] and dict(Counter(node.status for node in run.nodes)),
        "artifacts": os.path.isdir(run.artifacts or "") and artifacts.client_uri(artifacts.uri_of(run)),
        "next": next_step(run),
    }
    value |= {key: part for key, part in rest.items() if part}
    if failure:
        return text_result(to_text(value)) | {"isError": True}
    reply = structured_result({under: value} if under else value)
    return reply | {"content": reply["content"] + links}


def with_failures(run: "RunView", result: Any) -> Json:
    """The result of a run that succeeded although nodes failed, as an MCP result that says so."""
    from keelson_mcp.features.workflows.engine.views import describe_failures

    warning = describe_failures([node for node in run.nodes if node.failure])
    if not isinstance(result, str):  # Some clients show only the structured part.
        return structured_result({"run_warning": warning} | result)
    return {"content": [*text_result(result)["content"], *text_result(warning)["content"]]}


def next_step(run: "RunView") -> str:
    if run.pauses:
        return (
            f"It waits for the user's approval. Show them the message, and {run.pauses[0].command(run)}. "
            "mcp__workflow__respond asks them, or answers if `agents_may_answer`."
        )
    if run.status == "running":
        return "It goes on. Call mcp__workflow__status with wait=true."
    if run.status == "succeeded":
        return ""
    return (
        "mcp__workflow__status with logs=true and a node shows what it printed. "
        "mcp__workflow__resume reruns what failed or was edited."
    )


def _node(node: "NodeView", room: int) -> Json:
    parts: Json = {
        "output": shortened(node.output, room, node.id),
        "error": node.error,
        "waived": node.waived,
    }
    if node.items:
        failed = [item for item in node.items.listed if item.status == "failed"][:MAX_FAILED_ITEMS]
        parts["items"] = node.items.summary
        parts["failed_items"] = [
            {"id": item.id, "item": abridged(item.value), "error": item.error} for item in failed
        ]
    return {"id": node.id, "status": node.status} | {key: part for key, part in parts.items() if part}


def _text(value: Any) -> str:
    return "" if value is None else value if isinstance(value, str) else to_text(value)
