"""A chat's system prompt, and the transcript that a model gets when it has no session to resume."""

from collections.abc import Iterable

from keelson_mcp.contract.caller import Workplace
from keelson_mcp.contract.json import to_text
from keelson_mcp.features.chat.store import StoredTurn

REPLAY_CHARACTERS = 100_000


def system_prompt(place: Workplace | None, briefing: str) -> str:
    """A paragraph for each thing that the model should know before the user speaks."""
    paragraphs = ["You are talking with a developer, through keelson-mcp. Be brief, and say what you did."]
    if place:
        access = "You may change it." if place.write else "Do not change it: that takes `chat --write`."
        paragraphs.append(f"Their project is in {place.cwd}. {access}")
    return "\n\n".join(filter(None, [*paragraphs, briefing]))


def _answer(turn: StoredTurn) -> str:
    """All that the model said, with a line where it made each call."""
    return "\n\n".join(
        step["text"].strip() if "text" in step else f"[Called {step['name']}: {turn.call_status(step)}]"
        for step in turn.steps
    )


def replay(newest_first: Iterable[StoredTurn], prompt: str) -> tuple[str, bool]:
    """The prompt preceded by the latest turns that fit, and whether any were cut or left out."""
    lines: list[str] = []
    room, half = REPLAY_CHARACTERS, REPLAY_CHARACTERS // 2
    for turn in newest_first:
        answer = _answer(turn)
        entry = {"user": turn.prompt[:half], "assistant": answer[-half:]}
        if turn.status != "ok":
            entry["unfinished"] = turn.status
        room -= len(turn.prompt) + len(answer)
        if room >= 0 or not lines:
            lines.append(to_text(entry))
        if room < 0:
            break
    if not lines:
        return prompt, False
    cut = room < 0
    heading = f"The {'end of our conversation' if cut else 'conversation so far'}, a turn to a line:"
    return "\n".join([heading, *reversed(lines), "", "The user now says:", prompt]), cut
