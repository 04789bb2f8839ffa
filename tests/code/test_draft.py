"""A draft reads only some blocks of its text. It must do what the plain definition of an edit does."""

import random

import pytest

from keelson_mcp import Refusal
from keelson_mcp.code.editor import blocks, diff
from keelson_mcp.code.editor.blocks import Keys
from keelson_mcp.code.editor.draft import FileDraft
from keelson_mcp.code.files.text import plain
from tests.code.test_editor import git_apply


def defined(text, old, new, every):
    """The text after an edit, or the code of its refusal."""
    count = sum(text.startswith(old, at) for at in range(len(text)))
    if count == 1 or (count and every):
        return text.replace(old, new), None
    return text, "ambiguous_match" if count else "no_match"


def words(chance, count, ends):
    return "".join(
        chance.choice(["a", "é", " ", str(chance.randrange(99)), chance.choice(ends)]) for _ in range(count)
    )


def hunks(draft):
    return "".join(draft.comparison().hunks(1 << 30))


@pytest.mark.parametrize("ends", [["\n"], ["\r\n"], ["\n", "\r\n"]], ids=["lf", "crlf", "mixed"])
def test_edits_apply_in_order_and_match_once_and_git_applies_the_diff(ends, tmp_path, monkeypatch):
    chance, patch, results, outcomes = random.Random(21), "", {}, set()
    for name in map(str, range(120)):
        monkeypatch.setattr(blocks, "BLOCK_CHARS", chance.choice([1, 8, 40]))
        monkeypatch.setattr(diff, "_COMPARED_LINES", chance.choice([2, 500]))
        before = words(chance, chance.choice([20, 400]), ends) + ends[0] + chance.choice(["", "last"])
        text, steps = plain(before), []
        for _ in range(15):
            at = chance.randrange(len(text) + 1)
            old = text[at : at + chance.choice([1, 3, 6, 12, 30])] or "missing"
            edit = old, words(chance, chance.randrange(8), ["\n"]), chance.random() < 0.25
            text, code = defined(text, *edit)
            steps.append((edit, text, code))
        draft = FileDraft(before, Keys(old for (old, _, _), _, _ in steps))
        for (old, new, every), text, code in steps:
            try:
                outcome = draft.replace(name, old, new, every=every)
            except Refusal as refusal:
                outcome = refusal.code
            assert (plain(draft.text), outcome) == (text, code)
            outcomes.add(outcome)
        (tmp_path / name).write_bytes(before.encode())
        results[name] = draft.text.encode()
        patch += f"--- a/{name}\n+++ b/{name}\n{hunks(draft)}" * (draft.text != before)
    git_apply(tmp_path, patch)
    assert {name: (tmp_path / name).read_bytes() for name in results} == results and len(outcomes) == 3


def test_replacing_all_keeps_the_ends_of_other_lines():
    draft = FileDraft("a\r\nx\nb\nc\r\nx\r\nd\n", Keys([]))
    draft.replace("f", "x", "1\n2", every=True)
    assert draft.text == "a\r\n1\n2\nb\nc\r\n1\r\n2\r\nd\n"


def test_an_edit_reads_few_blocks_and_the_diff_has_only_its_lines():
    olds = [f"\n{n},row\n" for n in range(10_000, 99_000, 150)]
    text, keys = "".join(f"{n},row\n" for n in range(100_000)), Keys(olds)
    indexed, draft = blocks.Blocks(text, keys), FileDraft(text, keys)
    for old in olds:
        assert sum(map(len, indexed.around(old))) <= 3
        draft.replace("f", old, f"{old}added\n")
    assert [line for line in hunks(draft).splitlines() if line[0] in "+-"] == ["+added"] * len(olds)
