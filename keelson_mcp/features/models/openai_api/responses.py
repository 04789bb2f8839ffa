"""The Responses protocol: the request body, and the parser of its stream. The server stores nothing."""

from collections.abc import Iterator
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


class _ContentPart(BaseModel):
    type: str = ""
    text: str | None = None


class _OutputItem(BaseModel):
    type: str
    status: str | None = None
    content: list[_ContentPart] | None = None
    call_id: str | None = None
    name: str | None = None
    arguments: str | None = None
    summary: list[Json] | None = None
    encrypted_content: str | None = None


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
        return
    yield from message.reasoning
    if message.text or not message.calls:
        text = {"type": "input_text" if message.role == "user" else "output_text", "text": message.text}
        images = [{"type": "input_image", "image_url": url, "detail": "auto"} for url in message.images]
        yield {"type": "message", "role": message.role, "content": [text, *images]}
    for call in message.calls:
        yield {
            "type": "function_call",
            "call_id": call.id,
            "name": call.name,
            "arguments": call.safe_arguments,
        }


class Responses:
    path = "responses"

    @staticmethod
    def body(request: ModelRequest) -> Json:
        items = [item for message in request.messages for item in _to_wire(message)]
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
        statuses = [how, response.status, *(item.status for item in self._items)]
        if short := next((status for status in statuses if status in ("incomplete", "failed")), None):
            self.finish_reason = str((response.incomplete_details or {}).get("reason") or short)
        else:
            refused = any(part.type == "refusal" for item in self._items for part in item.content or ())
            self.finish_reason = "refusal" if refused else "stop"

    def _of(self, kind: str) -> list[_OutputItem]:
        return [item for item in self._items if item.type == kind]

    def message(self) -> Message:
        texts = ["".join(part.text or "" for part in item.content or ()) for item in self._of("message")]
        calls = [
            ToolCall(i.call_id or "", i.name or "", i.arguments or "") for i in self._of("function_call")
        ]
        reasoning = [
            {"type": "reasoning", "summary": item.summary or [], "encrypted_content": item.encrypted_content}
            for item in self._of("reasoning")
            if item.encrypted_content
        ]
        return Message("assistant", "\n\n".join(texts) or "".join(self._deltas), calls, reasoning=reasoning)
