"""A turn on a gateway: ask the model, run the tools that it calls, and ask again."""

import asyncio
import secrets
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing, suppress
from dataclasses import replace
from itertools import count, groupby

import apsw

from keelson_mcp.contract.json import Json
from keelson_mcp.contract.provider import Event, Finished, Notice, Toolbox, Turn
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.core import Core
from keelson_mcp.features.models.openai_api.chat import ChatCompletions
from keelson_mcp.features.models.openai_api.client import CONNECT_SECONDS, ApiClient
from keelson_mcp.features.models.openai_api.errors import ApiError, message_of
from keelson_mcp.features.models.openai_api.messages import (
    Message,
    ModelRequest,
    ModelResponse,
    StreamError,
    ToolCall,
    result_messages,
)
from keelson_mcp.features.models.openai_api.responses import Responses
from keelson_mcp.features.models.openai_api.transcripts import Transcripts
from keelson_mcp.features.models.refusals import refuse_options
from keelson_mcp.settings.providers import ProviderEntry

MAX_CONCURRENT_CALLS = 8
UNSAFE_SERVER = "llama.cpp"
PROBE_SECONDS = 3
_FELL_BACK = 'has no Responses endpoint, so Chat Completions is used. `protocol = "chat"` skips the attempt.'


class Gateway:
    def __init__(self, id: str, entry: ProviderEntry, core: Core) -> None:
        self.id, self._entry, self._core = id, entry, core
        self._transcripts = Transcripts(core.db, core.redactor)
        self._chat_only: set[str] = set()
        """Base URLs that turned out to lack Responses. Callers' variables can expand to several."""

    async def check(self, env: Mapping[str, str]) -> str:
        """Check that the server answers and accepts the key, without spending tokens. Raises `Refusal`."""
        async with ApiClient.open(self.id, self._entry, self._core, env) as client:
            try:
                async with asyncio.timeout(2 * CONNECT_SECONDS), client.request("models"):
                    pass
            except ApiError as error:
                if error.status not in (403, 404, 405):  # It need not list its models.
                    raise client.refusal(error) from None
            return f"{self.id} answers at {client.origin}."

    async def hides_cuts(self, env: Mapping[str, str]) -> bool:
        """Whether the server is one whose Responses reports a cut answer as complete. False if it is down."""
        with suppress(Refusal, TimeoutError):
            async with (
                asyncio.timeout(PROBE_SECONDS),
                ApiClient.open(self.id, self._entry, self._core, env) as client,
            ):
                with suppress(ApiError):
                    async with client.request("models"):
                        pass
                return client.server == UNSAFE_SERVER
        return False

    async def stream(self, turn: Turn) -> AsyncGenerator[Event, None]:
        request, toolbox = turn.request, turn.toolbox
        refuse_options(self.id, turn)
        async with ApiClient.open(self.id, self._entry, self._core, request.call.caller.env) as client:
            mask = self._core.redactor.outbound  # Opening the client added the key to what it masks.
            messages = self._transcripts.load(request.session)
            known = len(messages)
            messages.append(Message("user", mask.apply(request.prompt)))
            tools = toolbox.definitions
            model_request = ModelRequest(
                turn.model or "", mask.apply(request.system), request.effort, tools, messages
            )
            while True:
                async with aclosing(self._ask(client, model_request, messages)) as events:
                    async for event in events:
                        yield event
                if not (calls := (last := messages[-1]).calls):
                    break
                messages += result_messages(calls, await _run_calls(calls, toolbox, tools))
        try:
            session = self._transcripts.save(request.session, messages[known:], request.call.caller.project)
        except apsw.Error as error:  # The answer is paid for, and is worth having without its session.
            session = secrets.token_hex(16)
            yield Notice("session_not_saved", f"This turn was not stored, so it cannot be resumed: {error}.")
        yield Finished(last.text, session)

    def _refuse_unsafe_server(self, server: str | None) -> None:
        """Nothing in such a server's stream tells a cut answer from a whole one."""
        if server == UNSAFE_SERVER and "protocol" not in self._entry.model_fields_set:
            raise Refusal(
                "unsafe_protocol",
                f"The provider {self.id} is llama.cpp, whose Responses calls an answer complete even if it "
                "was cut at a limit.",
                f'Add `protocol = "chat"` to [providers.{self.id}] in config.toml.',
            )

    async def _ask(
        self, client: ApiClient, model_request: ModelRequest, messages: list[Message]
    ) -> AsyncGenerator[Event, None]:
        """Make one request, and append its answer to `messages`. Only a rejected request is retried."""
        chat = self._entry.protocol == "chat" or client.base in self._chat_only
        falling_back = False
        for attempt in count(1):
            answer = (ChatCompletions if chat or falling_back else Responses)(model_request.model)
            try:
                async with client.request(answer.path, answer.body(model_request)) as response:
                    if isinstance(answer, Responses):
                        self._refuse_unsafe_server(client.server)
                    if falling_back:  # Not sooner: with a wrong base_url, both endpoints are absent.
                        self._chat_only.add(client.base)
                        yield Notice("protocol_fallback", f"The provider {self.id} {_FELL_BACK}")
                    failure = None
                    try:
                        async with aclosing(client.events(response)) as events:
                            async for data in events:
                                for event in answer.read(data):
                                    yield event
                                if answer.closed:
                                    break
                    except (StreamError, ValueError, Refusal) as error:
                        failure = error
                yield answer.usage
                messages.append(_complete_message(client, answer, failure))
                return
            except ApiError as error:
                if isinstance(answer, Responses) and error.is_absent(model_request.model):
                    falling_back = True
                elif error.is_about_images and any(message.images for message in messages):
                    messages[:] = map(_without_images, messages)
                    yield Notice("images_dropped", f"{client.describe(error)} The images are left out.")
                elif (seconds := error.wait(attempt)) is not None:
                    yield Notice("retry", f"{client.describe(error)} Trying again in {seconds:.1f} s.")
                    await asyncio.sleep(seconds)
                else:
                    raise client.refusal(error) from None


def _complete_message(client: ApiClient, answer: ModelResponse, failure: Exception | None) -> Message:
    """The model's message. Raises `Refusal` if it is incomplete."""
    who = f"The provider {client.id}"
    if isinstance(failure, Refusal):
        raise failure
    if isinstance(failure, StreamError):
        raise Refusal(
            "provider_failed", f"{who} reported an error{client.quote(message_of(failure.args[0]))}"
        )
    if failure:
        raise Refusal(
            "bad_stream", f"{who} sent an event that is not of its protocol.", "Check its base_url."
        )
    if answer.finish_reason is None:
        raise Refusal("turn_cut_short", f"{who} broke off before the model had finished.", "Try again.")
    if answer.finish_reason != "stop":
        too_long = answer.finish_reason in ("length", "max_output_tokens")
        remedy = "Ask for less, or raise the server's limits on output and context." if too_long else ""
        raise Refusal(
            "turn_incomplete", f"{who} gave no whole answer{client.quote(answer.finish_reason)}", remedy
        )
    message = answer.message()
    if len({call.id for call in message.calls} - {""}) == len(message.calls):
        return message
    return replace(message, calls=[replace(c, id=f"call_{secrets.token_hex(8)}") for c in message.calls])


def _without_images(message: Message) -> Message:
    left_out = f"{message.text} [Left out: this model cannot see them.]"
    return replace(message, text=left_out, images=()) if message.images else message


async def _run_calls(calls: Sequence[ToolCall], toolbox: Toolbox, tools: Sequence[Json]) -> list[Json]:
    """Run adjacent read-only calls concurrently, and every other call alone, in the model's order."""
    reads = {tool["name"] for tool in tools if (tool.get("annotations") or {}).get("readOnlyHint") is True}

    async def run(call: ToolCall, slots: asyncio.Semaphore) -> Json:
        async with slots:
            try:
                arguments = call.parsed()
            except ValueError as problem:
                return toolbox.malformed(call.name, call.arguments, str(problem))
            return await toolbox.call(call.name, arguments)

    results = []
    for reading, adjacent in groupby(calls, lambda call: call.name in reads):
        slots = asyncio.Semaphore(MAX_CONCURRENT_CALLS if reading else 1)
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(run(call, slots)) for call in adjacent]
        results += [task.result() for task in tasks]
    return results
