"""Messages in a form that both protocols share, so a session can start in one and resume in the other."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, Protocol

from keelson_mcp.contract.json import Json, decode, to_text, well_formed
from keelson_mcp.contract.provider import Effort, Text, Thinking, Usage

MAX_RESULT_CHARACTERS = 60_000
MAX_IMAGES = 4
MAX_IMAGE_CHARACTERS = 5 * 1024 * 1024
"""Each is a limit for one tool result."""
HEARTBEAT = Text("")
"""Resets the idle timeout while the model writes a call's arguments."""


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: str
    extra: Json = field(default_factory=dict)
    """What the server wants back with the call, such as a signature of the model's thoughts."""

    def parsed(self) -> Json:
        """Raises `ValueError`."""
        try:
            value = decode(self.arguments.strip() or "{}")
        except RecursionError:
            raise ValueError("they are nested too deeply") from None
        if not isinstance(value, dict):
            raise ValueError("they are JSON of another kind")
        return value

    @property
    def safe_arguments(self) -> str:
        """The arguments to send back to the server, which may reject a history that it cannot parse."""
        try:
            return to_text(self.parsed(), compact=True)
        except ValueError:
            return "{}"


@dataclass(frozen=True)
class Message:
    role: Literal["user", "assistant", "tool"]
    text: str
    calls: Sequence[ToolCall] = ()
    call_id: str = ""
    """The id of the call that this is the result of."""
    images: Sequence[str] = ()
    """As data URLs. Like `reasoning` and `items`, they last for the turn only."""
    reasoning: Json = field(default_factory=dict)
    """The fields in which a Chat Completions server wants the model's thoughts back."""
    items: Sequence[Json] = ()
    """The output items that a Responses server wants back, in their order."""
    item_ids: Sequence[str | None] = ()
    """The Responses ids of its text and of each call, if they are valid without its reasoning."""


@dataclass(frozen=True)
class ModelRequest:
    """One request to a model."""

    model: str
    system: str | None
    effort: Effort | None
    tools: Sequence[Json]
    messages: Sequence[Message]

    def functions(self) -> Iterator[Json]:
        for tool in self.tools:
            schema = {"type": "object", "properties": {}} | tool.get("inputSchema", {})
            yield {"name": tool["name"], "description": tool.get("description") or "", "parameters": schema}


class ModelResponse(Protocol):
    """One streamed response, as far as it has come."""

    usage: Usage
    finish_reason: str | None
    """None until the model finishes. Then `stop`, or the server's reason for stopping early."""
    closed: bool
    """Nothing more is to come."""

    def read(self, data: str) -> Iterator[Text | Thinking]:
        """Parse one event. Raises `StreamError`, or `ValueError` if the event is malformed."""

    def message(self) -> Message: ...


class StreamError(Exception):
    """The server put an error in its stream. The argument is that error's JSON."""


def usage_of(model: str, prompt: int | None, output: int | None, cached: int | None) -> Usage:
    """Both protocols count cached tokens as part of the prompt."""
    return Usage(model, max(0, (prompt or 0) - (cached or 0)), output or 0, cached or 0)


def result_messages(calls: Sequence[ToolCall], results: Sequence[Json]) -> list[Message]:
    """Few servers take an image as a tool's result, so images follow in a message of the user's."""
    messages, image_messages = [], []
    for call, result in zip(calls, results, strict=True):
        text, images = _text_and_images(result)
        messages.append(Message("tool", text, call_id=call.id))
        if images:
            image_messages.append(Message("user", f"The images that {call.name} returned:", images=images))
    return messages + image_messages


def _text_and_images(result: Json) -> tuple[str, list[str]]:
    texts: list[str] = []
    images: list[str] = []
    for part in result.get("content") or ():
        match part:
            case {"type": "text", "text": str(text)} | {"type": "resource", "resource": {"text": str(text)}}:
                texts.append(text)
            case {
                "type": "image",
                "mimeType": "image/png" | "image/jpeg" | "image/gif" | "image/webp" as kind,
                "data": str(data),
            } if len(images) < MAX_IMAGES and len(data) <= MAX_IMAGE_CHARACTERS:
                images.append(f"data:{kind};base64,{data}")
                texts.append("[An image, which follows.]")
            case {"type": "resource_link", "uri": str(uri)}:
                texts.append(f"[A link to {uri}]")
            case {"type": str(kind)}:
                texts.append(
                    f"[This {kind} cannot be shown: it is too large, or of a kind that is not sent.]"
                )
    if not texts and "structuredContent" in result:
        texts.append(to_text(result["structuredContent"], compact=True))
    text = well_formed(_shortened("\n".join(texts) or "[No output.]"))
    return f"Error: {text}" if result.get("isError") else text, images


def _shortened(text: str) -> str:
    """Cut the middle. The end is kept, since that is where a command reports its outcome."""
    if (excess := len(text) - MAX_RESULT_CHARACTERS) <= 0:
        return text
    half = MAX_RESULT_CHARACTERS // 2
    return f"{text[:half]}\n[{excess} characters are left out here. Ask for less.]\n{text[-half:]}"
