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
from keelson_mcp.features.models.openai_api.errors import ApiError, words_of
from keelson_mcp.features.models.openai_api.messages import (
    Message,
    ModelRequest,
    ModelResponse,
    Reported,
    ToolCall,
    result_messages,
)
from keelson_mcp.features.models.openai_api.responses import Responses
from keelson_mcp.features.models.openai_api.transcripts import Transcripts
from keelson_mcp.features.models.refusals import refuse_options
from keelson_mcp.settings.providers import ProviderEntry

AT_ONCE = 8
HIDES_CUTS = "llama.cpp"
PROBE_SECONDS = 3
_FELL_BACK = 'has no Responses endpoint, so Chat Completions is used. `protocol = "chat"` skips the attempt.'


class Gateway:
    def __init__(self, id: str, entry: ProviderEntry, core: Core) -> None:
        self.id, self._entry, self._core = id, entry, core
        self._transcripts = Transcripts(core.db, core.redactor)
        self._chat_only: set[str] = set()
        """The addresses that were found to lack Responses. Callers' variables may lead to several."""

    async def examine(self, env: Mapping[str, str]) -> str:
        """Whether it can be reached and takes the key, at no cost in tokens. Raises `Refusal`."""
        async with ApiClient.open(self.id, self._entry, self._core, env) as link:
            try:
                async with asyncio.timeout(2 * CONNECT_SECONDS), link.exchange("models"):
                    pass
            except ApiError as rejected:
                if rejected.status not in (403, 404, 405):  # It need not list its models.
                    raise link.refusal(rejected) from None
            return f"{self.id} answers at {link.where}."

    async def hides_cuts(self, env: Mapping[str, str]) -> bool:
        """Whether the server names itself as one whose Responses hides them. False if it is down."""
        with suppress(Refusal, TimeoutError):
            async with (
                asyncio.timeout(PROBE_SECONDS),
                ApiClient.open(self.id, self._entry, self._core, env) as link,
            ):
                with suppress(ApiError):
                    async with link.exchange("models"):
                        pass
                return link.server == HIDES_CUTS
        return False

    async def stream(self, turn: Turn) -> AsyncGenerator[Event, None]:
        request, toolbox = turn.request, turn.toolbox
        refuse_options(self.id, turn)
        async with ApiClient.open(self.id, self._entry, self._core, request.call.caller.env) as link:
            mask = self._core.redactor.outbound  # Only now is the key among what it masks.
            messages = self._transcripts.load(request.session)
            known = len(messages)
            messages.append(Message("user", mask.apply(request.prompt)))
            tools = toolbox.definitions
            question = ModelRequest(
                turn.model or "", mask.apply(request.system), request.effort, tools, messages
            )
            while True:
                async with aclosing(self._ask(link, question, messages)) as events:
                    async for event in events:
                        yield event
                if not (calls := (last := messages[-1]).calls):
                    break
                messages += result_messages(calls, await _run(calls, toolbox, tools))
        try:
            session = self._transcripts.save(request.session, messages[known:], request.call.caller.project)
        except apsw.Error as error:  # The answer is paid for, and is worth having without its session.
            session = secrets.token_hex(16)
            yield Notice(
                "session_not_saved", f"No turn can go on from this one, as it was not stored: {error}."
            )
        yield Finished(last.text, session)

    def _refuse_a_server_that_hides_cuts(self, server: str | None) -> None:
        """Half an answer would pass for a whole one, and nothing in the stream tells them apart."""
        if server == HIDES_CUTS and "protocol" not in self._entry.model_fields_set:
            raise Refusal(
                "unsafe_protocol",
                f"The provider {self.id} is llama.cpp, whose Responses calls an answer complete even if it "
                "was cut at a limit.",
                f'Add `protocol = "chat"` to [providers.{self.id}] in config.toml.',
            )

    async def _ask(
        self, link: ApiClient, question: ModelRequest, messages: list[Message]
    ) -> AsyncGenerator[Event, None]:
        """One request, whose answer joins `messages`. Only one that was rejected outright is sent again."""
        chat = self._entry.protocol == "chat" or link.base in self._chat_only
        falling_back = False
        for attempt in count(1):
            answer = (ChatCompletions if chat or falling_back else Responses)(question.model)
            try:
                async with link.exchange(answer.path, answer.body(question)) as response:
                    if isinstance(answer, Responses):
                        self._refuse_a_server_that_hides_cuts(link.server)
                    if falling_back:  # Not sooner: with a wrong base_url, both endpoints are absent.
                        self._chat_only.add(link.base)
                        yield Notice("protocol_fallback", f"The provider {self.id} {_FELL_BACK}")
                    failure = None
                    try:
                        async with aclosing(link.events(response)) as events:
                            async for data in events:
                                for event in answer.read(data):
                                    yield event
                                if answer.closed:
                                    break
                    except (Reported, ValueError, Refusal) as error:
                        failure = error
                yield answer.usage
                messages.append(_concluded(link, answer, failure))
                return
            except ApiError as rejected:
                if isinstance(answer, Responses) and rejected.is_absent(question.model):
                    falling_back = True
                elif rejected.is_about_images and any(message.images for message in messages):
                    messages[:] = map(_without_images, messages)
                    yield Notice("images_dropped", f"{link.said(rejected)} The images are left out.")
                elif (seconds := rejected.wait(attempt)) is not None:
                    yield Notice("retry", f"{link.said(rejected)} Trying again in {seconds:.1f} s.")
                    await asyncio.sleep(seconds)
                else:
                    raise link.refusal(rejected) from None


def _concluded(link: ApiClient, answer: ModelResponse, failure: Exception | None) -> Message:
    """The model's message, if it is whole."""
    who = f"The provider {link.id}"
    if isinstance(failure, Refusal):
        raise failure
    if isinstance(failure, Reported):
        raise Refusal("provider_failed", f"{who} reported an error{link.quote(words_of(failure.args[0]))}")
    if failure:
        raise Refusal(
            "bad_stream", f"{who} sent an event that is not of its protocol.", "Check its base_url."
        )
    if answer.ending is None:
        raise Refusal("turn_cut_short", f"{who} broke off before the model had finished.", "Try again.")
    if answer.ending != "stop":
        too_long = answer.ending in ("length", "max_output_tokens")
        remedy = "Ask for less, or raise the server's limits on output and context." if too_long else ""
        raise Refusal("turn_incomplete", f"{who} gave no whole answer{link.quote(answer.ending)}", remedy)
    message = answer.message()
    if len({call.id for call in message.calls} - {""}) == len(message.calls):
        return message
    return replace(message, calls=[replace(c, id=f"call_{secrets.token_hex(8)}") for c in message.calls])


def _without_images(message: Message) -> Message:
    left_out = f"{message.text} [Left out: this model cannot see them.]"
    return replace(message, text=left_out, images=()) if message.images else message


async def _run(calls: Sequence[ToolCall], toolbox: Toolbox, tools: Sequence[Json]) -> list[Json]:
    """Neighbours that only read run at once. Every other call runs alone, in the model's order."""
    reads = {tool["name"] for tool in tools if (tool.get("annotations") or {}).get("readOnlyHint") is True}

    async def run(call: ToolCall, places: asyncio.Semaphore) -> Json:
        async with places:
            try:
                arguments = call.parsed()
            except ValueError as problem:
                return toolbox.malformed(call.name, call.arguments, str(problem))
            return await toolbox.call(call.name, arguments)

    results = []
    for reading, neighbours in groupby(calls, lambda call: call.name in reads):
        places = asyncio.Semaphore(AT_ONCE if reading else 1)
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(run(call, places)) for call in neighbours]
        results += [task.result() for task in tasks]
    return results
