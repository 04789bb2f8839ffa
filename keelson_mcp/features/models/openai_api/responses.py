"""The Responses protocol: the request body, and the parser of its stream. The server stores nothing."""

from collections.abc import Iterator
from itertools import zip_longest
from typing import Any

from pydantic import BaseModel, NonNegativeInt

from keelson_mcp.contract.json import Json
from keelson_mcp.contract.provider import Text, Thinking, Usage
from keelson_mcp.features.models.openai_api.messages import (
    HEARTBEAT,
    Message,
    ModelRequest,
    StreamError,
    ToolCall,
    usage_of,
)


class _ContentPart(BaseModel, extra="allow"):
    type: str = ""
    text: str | None = None


class _OutputItem(BaseModel, extra="allow"):
    """Unknown fields are kept, since the item goes back to the server."""

    type: str
    id: str | None = None
    status: str | None = None
    content: list[_ContentPart] | None = None
    call_id: str | None = None
    name: str | None = None
    arguments: str | None = None
    summary: list[Json] | None = None
    encrypted_content: str | None = None
    signature: str | None = None

    @property
    def text(self) -> str:
        return "".join(part.text or "" for part in self.content or ())

    @property
    def is_reference(self) -> bool:
        """Whether it only names reasoning. The server stored none, so it would refuse the item."""
        return self.type == "reasoning" and not (self.encrypted_content or self.signature or self.text)


class _InputDetails(BaseModel):
    cached_tokens: NonNegativeInt | None = None


class _ResponseUsage(BaseModel):
    input_tokens: NonNegativeInt | None = None
    output_tokens: NonNegativeInt | None = None
    input_tokens_details: _InputDetails | None = None


class _ResponseBody(BaseModel):
    status: str | None = None
    output: list[_OutputItem] | None = None
    usage: _ResponseUsage | None = None
    incomplete_details: Json | None = None
    error: Any = None


class _Event(BaseModel):
    type: str = ""
    delta: Any = None
    item: _OutputItem | None = None
    response: _ResponseBody | None = None
    message: Any = None
    error: Any = None


def _to_wire(message: Message) -> Iterator[Json]:
    if message.role == "tool":
        yield {"type": "function_call_output", "call_id": message.call_id, "output": message.text}
    elif message.role == "user":
        text = {"type": "input_text", "text": message.text}
        images = [{"type": "input_image", "image_url": url, "detail": "auto"} for url in message.images]
        yield {"type": "message", "role": "user", "content": [text, *images]}
    else:
        calls = iter(message.calls)
        for item in message.items or _rebuilt_items(message):
            if item["type"] == "function_call":
                call = next(calls)
                yield item | {"call_id": call.id, "name": call.name, "arguments": call.safe_arguments}
            else:
                yield item


def _rebuilt_items(message: Message) -> Iterator[Json]:
    """The items of a message from an earlier turn."""
    text_id, *call_ids = message.item_ids or [None]
    if message.text or not message.calls:
        yield {"type": "message", "id": text_id, "content": [{"type": "output_text", "text": message.text}]}
    for _, id in zip_longest(message.calls, call_ids):
        yield {"type": "function_call", "id": id}


def _with_required_fields(position: int, item: Json) -> Json:
    """OpenRouter and vLLM require these of the model's items. An id made here is the same in each request."""
    if item["type"] == "reasoning":
        return {"summary": []} | item
    if item["type"] == "function_call":
        return {"status": "completed"} | item | {"id": item.get("id") or f"fc_input_{position}"}
    if item["type"] == "message" and item.get("role") != "user":
        content = [{"annotations": []} | part for part in item["content"]]
        id = item.get("id") or f"msg_input_{position}"
        return {"role": "assistant", "status": "completed"} | item | {"id": id, "content": content}
    return item


class Responses:
    path = "responses"

    @staticmethod
    def body(request: ModelRequest) -> Json:
        given = (item for message in request.messages for item in _to_wire(message))
        items = [_with_required_fields(position, item) for position, item in enumerate(given)]
        body: Json = {"model": request.model, "input": items, "stream": True, "store": False}
        if request.system:
            body["instructions"] = request.system
        if request.tools:
            # Strict is the default here, and would make every optional argument required.
            body["tools"] = [{"type": "function", "strict": False} | each for each in request.functions()]
        if request.effort:
            body |= {"reasoning": {"effort": request.effort}, "include": ["reasoning.encrypted_content"]}
        return body

    def __init__(self, model: str) -> None:
        self.usage = Usage(model)
        self.finish_reason: str | None = None
        self.closed = False
        self._deltas: list[str] = []
        self._items: list[_OutputItem] = []

    def read(self, data: str) -> Iterator[Text | Thinking]:
        if data.strip() == "[DONE]":
            self.closed = True
            return
        match event := _Event.model_validate_json(data):
            case _Event(type="response.output_text.delta" | "response.refusal.delta", delta=str(text)):
                self._deltas.append(text)
                yield Text(text)
            case _Event(
                type="response.reasoning_text.delta" | "response.reasoning_summary_text.delta",
                delta=str(text),
            ):
                yield Thinking(text)
            case _Event(type="response.function_call_arguments.delta"):
                yield HEARTBEAT
            case _Event(type="response.output_item.added", item=_OutputItem(type="message")) if self._deltas:
                yield Text("\n\n")
            case _Event(type="response.output_item.done", item=_OutputItem() as item):
                self._items.append(item)
            case _Event(type="response.completed" | "response.incomplete" | "response.failed"):
                self._end(event.type.removeprefix("response."), event.response or _ResponseBody())
                if not self._deltas:
                    yield Text(self.message().text)
            case _ if event.error or event.type == "error":
                raise StreamError(event.error or event.message)

    def _end(self, how: str, response: _ResponseBody) -> None:
        self.closed = True
        if used := response.usage:
            cached = (used.input_tokens_details or _InputDetails()).cached_tokens
            self.usage = usage_of(self.usage.model, used.input_tokens, used.output_tokens, cached)
        if response.error:
            raise StreamError(response.error)
        self._items = response.output or self._items
        if self._deltas and not any(item.text for item in self._of("message")):
            self._add_streamed_text()
        statuses = [how, response.status, *(item.status for item in self._items)]
        if short := next((status for status in statuses if status in ("incomplete", "failed")), None):
            self.finish_reason = str((response.incomplete_details or {}).get("reason") or short)
        else:
            refused = any(part.type == "refusal" for item in self._items for part in item.content or ())
            self.finish_reason = "refusal" if refused else "stop"

    def _add_streamed_text(self) -> None:
        """For a server that does not repeat the text in an item. It goes before the calls."""
        part = _ContentPart(type="output_text", text="".join(self._deltas))
        kinds = [*(item.type for item in self._items), "function_call"]
        self._items.insert(kinds.index("function_call"), _OutputItem(type="message", content=[part]))

    def _of(self, kind: str) -> list[_OutputItem]:
        return [item for item in self._items if item.type == kind]

    def message(self) -> Message:
        texts, uses = [item for item in self._of("message") if item.text], self._of("function_call")
        thoughts = self._of("reasoning")
        # OpenAI refuses the id of a message or a call that comes without the reasoning that led to it.
        dropped = {"id"} if any(item.is_reference for item in thoughts) else None
        items = [
            item.model_dump(exclude_none=True, exclude=dropped)
            for item in self._items
            if item in (*texts, *uses, *thoughts) and not item.is_reference
        ]
        ids = [] if thoughts else [texts[0].id if texts else None, *(item.id for item in uses)]
        calls = [ToolCall(item.call_id or "", item.name or "", item.arguments or "") for item in uses]
        return Message(
            "assistant", "\n\n".join(item.text for item in texts), calls, items=items, item_ids=ids
        )
