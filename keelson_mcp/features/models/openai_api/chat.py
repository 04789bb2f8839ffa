"""Chat Completions: how a question is written, and how its stream is read."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from pydantic import BaseModel, NonNegativeInt

from keelson_mcp.contract.json import Json, to_text
from keelson_mcp.contract.provider import Text, Thinking, Usage
from keelson_mcp.features.models.openai_api.messages import (
    PULSE,
    Message,
    ModelRequest,
    Reported,
    ToolCall,
    usage_of,
)

_CLEAN_ENDS = {"stop", "tool_calls", "function_call", "eos", "eos_token", "end_turn", "stop_sequence"}


class _Function(BaseModel):
    name: str | None = None
    arguments: str | Json | None = None


class _CallDelta(BaseModel):
    index: int | None = None
    id: str | None = None
    function: _Function | None = None
    extra_content: Json | None = None


class _Delta(BaseModel):
    content: str | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[_CallDelta] | None = None


class _Choice(BaseModel):
    delta: _Delta | None = None
    finish_reason: str | None = None


class _Details(BaseModel):
    cached_tokens: NonNegativeInt | None = None


class _Usage(BaseModel):
    prompt_tokens: NonNegativeInt | None = None
    completion_tokens: NonNegativeInt | None = None
    prompt_tokens_details: _Details | None = None


class _Chunk(BaseModel):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None


@dataclass
class _Draft:
    id: str
    name: str = ""
    arguments: list[str] = field(default_factory=list)
    carried: Json = field(default_factory=dict)


def _written(message: Message) -> Json:
    written: Json = {"role": message.role, "content": message.text}
    if message.role == "tool":
        written["tool_call_id"] = message.answers
    if message.images:
        images = [{"type": "image_url", "image_url": {"url": url}} for url in message.images]
        written["content"] = [{"type": "text", "text": message.text}, *images]
    if message.calls:
        written["tool_calls"] = [
            {"id": c.id, "type": "function", "function": {"name": c.name, "arguments": c.echoed}} | c.carried
            for c in message.calls
        ]
    for thoughts in message.reasoning:
        written |= thoughts
    return written


class ChatCompletions:
    path = "chat/completions"

    @staticmethod
    def body(question: ModelRequest) -> Json:
        system = [{"role": "system", "content": question.system}] if question.system else []
        body: Json = {"model": question.model, "messages": [*system, *map(_written, question.messages)]}
        if question.tools:
            body["tools"] = [{"type": "function", "function": each} for each in question.functions()]
        if question.effort:
            body["reasoning_effort"] = question.effort
        return body | {"stream": True, "stream_options": {"include_usage": True}}

    def __init__(self, model: str) -> None:
        self.usage = Usage(model)
        self.ending: str | None = None
        self.closed = False
        self._text: list[str] = []
        self._thoughts: list[str] = []
        self._refused = False
        self._drafts: list[_Draft] = []
        self._open: dict[int | None, _Draft] = {}

    def read(self, data: str) -> Iterator[Text | Thinking]:
        if data.strip() == "[DONE]":
            self.closed = True
            return
        chunk = _Chunk.model_validate_json(data)
        if chunk.error:
            raise Reported(chunk.error)
        if used := chunk.usage:
            cached = (used.prompt_tokens_details or _Details()).cached_tokens
            self.usage = usage_of(self.usage.model, used.prompt_tokens, used.completion_tokens, cached)
        for choice in chunk.choices or ():
            yield from self._take(choice.delta or _Delta())
            if reason := choice.finish_reason:
                clean = reason.lower() in _CLEAN_ENDS
                self.ending = "refusal" if self._refused else "stop" if clean else reason

    def _take(self, delta: _Delta) -> Iterator[Text | Thinking]:
        self._refused |= bool(delta.refusal)
        if delta.reasoning_content:
            self._thoughts.append(delta.reasoning_content)
        if thought := delta.reasoning_content or delta.reasoning:
            yield Thinking(thought)
        if text := delta.content or delta.refusal:
            self._text.append(text)
            yield Text(text)
        for piece in delta.tool_calls or ():
            self._extend(piece)
            yield PULSE

    def _extend(self, piece: _CallDelta) -> None:
        draft, function = self._open.get(piece.index), piece.function or _Function()
        # Some servers give every call the same index, or none. A new id with a name is a new call.
        if draft is None or (function.name and draft.name and piece.id not in (None, "", draft.id)):
            self._drafts.append(draft := _Draft(piece.id or ""))
            self._open[piece.index] = draft
        draft.name = function.name or draft.name
        arguments = function.arguments or ""
        draft.arguments.append(arguments if isinstance(arguments, str) else to_text(arguments))
        if piece.extra_content:
            draft.carried = {"extra_content": piece.extra_content}

    def message(self) -> Message:
        calls = [ToolCall(d.id, d.name, "".join(d.arguments), d.carried) for d in self._drafts]
        reasoning = [{"reasoning_content": "".join(self._thoughts)}] if self._thoughts else []
        return Message("assistant", "".join(self._text), calls, reasoning=reasoning)
