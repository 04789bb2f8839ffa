"""What particular services add to OpenAI's protocols, in the shapes that their documentation gives."""

import json

import pytest

from keelson_mcp.contract.provider import Text, Thinking
from tests.support.gateway import Raw, bench, events, says

CALL = {"index": 0, "id": "c", "function": {"name": "mcp__lab__note", "arguments": "{}"}}
USE = {"type": "function_call", "id": "fc_a", "status": "completed", "call_id": "c"} | CALL["function"]


def chunk(finish=None, **delta):
    return {"choices": [{"delta": delta, "finish_reason": finish}]}


def text(words):
    return {"type": "text", "text": words}


def said(id, words):
    content = [{"type": "output_text", "text": words, "annotations": []}]
    return {"type": "message", "id": id, "status": "completed", "role": "assistant", "content": content}


def output(*items):
    return events({"type": "response.completed", "response": {"output": items}})


async def test_openrouter_gets_its_reasoning_details_back_as_whole_blocks(tmp_path):
    block = {"type": "reasoning.text", "format": "anthropic-claude-v1", "index": 0}
    encrypted = [{"type": "reasoning.encrypted", "data": data, "index": 0} for data in "AB"]
    pieces = [
        block | {"text": "Let ", "signature": None},
        block | {"text": "me see."},
        block | {"signature": "one"},
        block | {"text": "More.", "signature": "two"},
        *encrypted,
    ]
    chunks = [chunk(reasoning=piece.get("text"), reasoning_details=[piece]) for piece in pieces]
    async with bench(tmp_path, events(*chunks, chunk("tool_calls", tool_calls=[CALL])), says("Done")) as it:
        await it.turn(on_event=(heard := []).append)
    whole = block | {"text": "Let me see.", "signature": "one"}
    assert it.server.bodies[1]["messages"][1]["reasoning_details"] == [whole, *pieces[3:]]
    assert "".join(event.text for event in heard if isinstance(event, Thinking)) == "Let me see.More."


async def test_openrouter_s_errors_give_the_upstream_reason(tmp_path):
    def error(raw):
        metadata = {"provider_name": "Acme", "raw": raw}
        return {"error": {"code": 400, "message": "Provider returned error", "metadata": metadata}}

    upstream = {"type": "error", "error": {"message": "Too long"}}
    answers = [Raw(400, error(raw)) for raw in ("Too long", upstream, json.dumps(upstream))]
    answers += [events(error("Too long")), events({"choices": [error("Too long")]})]
    async with bench(tmp_path, *answers) as it:
        for _ in answers:
            assert "Provider returned error: Acme: Too long." in str(await it.refusal())


async def test_mistral_s_content_is_a_list_and_its_thinking_goes_back(tmp_path):
    def thinking(words):
        return {"type": "thinking", "thinking": [text(words)]}

    first = events(
        chunk(content=[thinking("Hm")]),
        chunk(content=[thinking("."), text("Let "), {"type": "reference", "reference_ids": [1]}]),
        chunk("tool_calls", content="me see.", tool_calls=[CALL]),
    )
    async with bench(tmp_path, first, events(chunk("stop", content=[text("Done")]))) as it:
        assert (await it.turn(on_event=(heard := []).append)).text == "Done"
    assert heard[:4] == [Thinking("Hm"), Thinking("."), Text("Let "), Text("me see.")]
    assert it.server.bodies[1]["messages"][1]["content"] == [thinking("Hm."), text("Let me see.")]


async def test_responses_items_go_back_with_their_id_and_status_in_later_turns_too(tmp_path):
    items, last = [said("msg_a", "Let me see."), USE], said("msg_b", "Done")
    async with bench(tmp_path, output(*items), output(last), says("Yes"), protocol="responses") as it:
        await it.turn(session=(await it.turn()).session)
    _, second, third = (body["input"] for body in it.server.bodies)
    assert second[1:3] == items
    assert third[:-1] == [*second, last]


@pytest.mark.parametrize("held", [{"encrypted_content": "x"}, {"signature": "s", "format": "f"}, {}])
async def test_an_id_goes_back_only_beside_the_reasoning_that_led_to_it(tmp_path, held):
    items = [{"type": "reasoning", "id": "rs_a", "summary": []} | held, said("msg_a", "Let me see."), USE]
    async with bench(tmp_path, output(*items), says("Done"), says("Yes"), protocol="responses") as it:
        await it.turn(session=(await it.turn()).session)
    _, second, third = (body["input"] for body in it.server.bodies)
    renamed = [items[1] | {"id": "msg_input_1"}, USE | {"id": "fc_input_2"}]
    assert second[1:-1] == (items if held else renamed)
    assert third[1:3] == renamed
