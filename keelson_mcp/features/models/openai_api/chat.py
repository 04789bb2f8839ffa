"""The Chat Completions protocol: the request body, and the parser of its stream."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from pydantic import BaseModel, NonNegativeInt

from keelson_mcp.contract.json import Json, to_text
from keelson_mcp.contract.provider import Text, Thinking, Usage
from keelson_mcp.features.models.openai_api.messages import (
    HEARTBEAT,
    Message,
    ModelRequest,
    StreamError,
    ToolCall,
    usage_of,
)

_CLEAN_ENDS = {"stop", "tool_calls", "function_call", "eos", "eos_token", "end_turn", "stop_sequence"}
_DETAIL_TEXT = {"reasoning.text": "text", "reasoning.summary": "summary"}
"""The kinds of OpenRouter's `reasoning_details` that come in pieces, and the field that grows."""


class _Function(BaseModel):
    name: str | None = None
    arguments: str | Json | None = None


class _CallDelta(BaseModel):
    index: int | None = None
    id: str | None = None
    function: _Function | None = None
    extra_content: Json | None = None


class _Part(BaseModel):
    """One of a list in `content`, as Mistral sends it. Kinds other than text and thinking are skipped."""

    type: str = "text"
    text: str | None = None
    thinking: "str | list[_Part] | None" = None


class _Delta(BaseModel):
    content: str | list[_Part] | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    reasoning_details: list[Json] | None = None
    tool_calls: list[_CallDelta] | None = None


class _Choice(BaseModel):
    delta: _Delta | None = None
    finish_reason: str | None = None
    error: Any = None


class _PromptDetails(BaseModel):
    cached_tokens: NonNegativeInt | None = None


class _ChatUsage(BaseModel):
    prompt_tokens: NonNegativeInt | None = None
    completion_tokens: NonNegativeInt | None = None
    prompt_tokens_details: _PromptDetails | None = None


class _Chunk(BaseModel):
    choices: list[_Choice] | None = None
    usage: _ChatUsage | None = None
    error: Any = None


@dataclass
class _PartialCall:
    id: str
    name: str = ""
    arguments: list[str] = field(default_factory=list)
    extra: Json = field(default_factory=dict)


def _to_wire(message: Message) -> Json:
    wire: Json = {"role": message.role, "content": message.text}
    if message.role == "tool":
        wire["tool_call_id"] = message.call_id
    if message.images:
        images = [{"type": "image_url", "image_url": {"url": url}} for url in message.images]
        wire["content"] = [{"type": "text", "text": message.text}, *images]
    if message.calls:
        wire["tool_calls"] = [
            {"id": c.id, "type": "function", "function": {"name": c.name, "arguments": c.safe_arguments}}
            | c.extra
            for c in message.calls
        ]
    return wire | message.reasoning


def _parts(content: str | list[_Part] | None) -> list[_Part]:
    return [_Part(text=content)] if isinstance(content, str) else content or []


def _continues(block: Json, piece: Json) -> bool:
    """Whether a piece of `reasoning_details` belongs to the block before it. A signature ends a block."""
    if block.get("signature") and piece.get("signature") != block["signature"]:
        return False
    known = (key for key in ("type", "index", "id") if None not in (block.get(key), piece.get(key)))
    return all(block[key] == piece[key] for key in known)


class ChatCompletions:
    path = "chat/completions"

    @staticmethod
    def body(request: ModelRequest) -> Json:
        system = [{"role": "system", "content": request.system}] if request.system else []
        body: Json = {"model": request.model, "messages": [*system, *map(_to_wire, request.messages)]}
        if request.tools:
            body["tools"] = [{"type": "function", "function": each} for each in request.functions()]
        if request.effort:
            body["reasoning_effort"] = request.effort
        return body | {"stream": True, "stream_options": {"include_usage": True}}

    def __init__(self, model: str) -> None:
        self.usage = Usage(model)
        self.finish_reason: str | None = None
        self.closed = False
        self._text: list[str] = []
        self._thoughts: list[str] = []
        self._thinking_parts: list[str] = []
        self._details: list[Json] = []
        self._refused = False
        self._calls: list[_PartialCall] = []
        self._open: dict[int | None, _PartialCall] = {}

    def read(self, data: str) -> Iterator[Text | Thinking]:
        if data.strip() == "[DONE]":
            self.closed = True
            return
        chunk = _Chunk.model_validate_json(data)
        if chunk.error:
            raise StreamError(chunk.error)
        if used := chunk.usage:
            cached = (used.prompt_tokens_details or _PromptDetails()).cached_tokens
            self.usage = usage_of(self.usage.model, used.prompt_tokens, used.completion_tokens, cached)
        for choice in chunk.choices or ():
            if choice.error:
                raise StreamError(choice.error)
            yield from self._read_delta(choice.delta or _Delta())
            if reason := choice.finish_reason:
                clean = reason.lower() in _CLEAN_ENDS
                self.finish_reason = "refusal" if self._refused else "stop" if clean else reason

    def _read_delta(self, delta: _Delta) -> Iterator[Text | Thinking]:
        self._refused |= bool(delta.refusal)
        if delta.reasoning_content:
            self._thoughts.append(delta.reasoning_content)
        detailed = "".join(map(self._add_detail, delta.reasoning_details or ()))
        if thought := delta.reasoning_content or delta.reasoning or detailed:
            yield Thinking(thought)
        for part in _parts(delta.content or delta.refusal):
            if part.type == "thinking":
                self._thinking_parts.append("".join(inner.text or "" for inner in _parts(part.thinking)))
                yield Thinking(self._thinking_parts[-1])
            elif part.type == "text" and part.text:
                self._text.append(part.text)
                yield Text(part.text)
        for piece in delta.tool_calls or ():
            self._extend(piece)
            yield HEARTBEAT

    def _add_detail(self, piece: Json) -> str:
        """Join the pieces of a block, since its signature is of the whole text. Returns the piece's text."""
        key = _DETAIL_TEXT.get(str(piece.get("type")))
        text = str(piece.get(key) or "") if key else ""
        if key and self._details and _continues(block := self._details[-1], piece):
            whole = f"{block.get(key) or ''}{text}"
            block |= {name: value for name, value in piece.items() if value} | {key: whole}
        else:
            self._details.append(piece)
        return text

    def _extend(self, piece: _CallDelta) -> None:
        call, function = self._open.get(piece.index), piece.function or _Function()
        # Some servers give every call the same index, or none. A new id with a name is a new call.
        if call is None or (function.name and call.name and piece.id not in (None, "", call.id)):
            self._calls.append(call := _PartialCall(piece.id or ""))
            self._open[piece.index] = call
        call.name = function.name or call.name
        arguments = function.arguments or ""
        call.arguments.append(arguments if isinstance(arguments, str) else to_text(arguments))
        if piece.extra_content:
            call.extra = {"extra_content": piece.extra_content}

    def message(self) -> Message:
        calls = [ToolCall(d.id, d.name, "".join(d.arguments), d.extra) for d in self._calls]
        text = "".join(self._text)
        reasoning: Json = {"reasoning_content": "".join(self._thoughts), "reasoning_details": self._details}
        if thought := "".join(self._thinking_parts):
            thinking = {"type": "thinking", "thinking": [{"type": "text", "text": thought}]}
            reasoning["content"] = [thinking, {"type": "text", "text": text}] if text else [thinking]
        return Message("assistant", text, calls, reasoning={k: v for k, v in reasoning.items() if v})
