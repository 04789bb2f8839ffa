"""An agent supersedes evidence, and the operator keeps the history."""

import json

OLD, NEW = "The tests need Postgres 15.", "The tests need Postgres 16."


async def test_a_correction_replaces_the_entry_and_its_note_and_the_history_stays(memory):
    old, note = await memory.remember(OLD), (await memory.use("note", text=OLD))["id"]
    new = await memory.use("note", text=NEW, supersedes=old, caller={"name": "codex"})
    assert new["superseded"] == [old, note]
    await memory.restart()
    assert await memory.texts("postgres 15") == await memory.texts("") == [NEW]
    shown = await memory.command("memory_show", id=old)
    assert (shown["text"], shown["standing"], shown["superseded_by"]) == (OLD, "superseded", new["id"])
    assert (shown["history"][0]["how"], shown["history"][0]["actor"]) == ("superseded", "client:codex")
    assert set((await memory.command("memory_show", id=new["id"]))["supersedes"]) == {old, note}
    await memory.command("memory_demote", id=old)
    assert await memory.texts("15") == [OLD]


async def test_an_old_text_returns_only_by_a_correction_or_once_its_own_is_gone(memory):
    old = await memory.remember(OLD)
    new = await memory.remember(NEW, supersedes=old)
    assert new in (await memory.use("remember", text=OLD))["note"]
    assert new in (await memory.refusal(memory.remember("Use SQLite.", supersedes=old))).remedy
    assert await memory.texts("postgres") == [NEW]
    assert await memory.remember(OLD, supersedes=new) == old
    assert await memory.texts("postgres") == [OLD]
    await memory.command("memory_erase", id=old)
    assert await memory.remember(NEW) == new
    assert await memory.texts("postgres") == [NEW]


async def test_only_evidence_that_the_agent_sees_is_superseded(memory, tmp_path):
    (other := tmp_path / "other").mkdir()
    instruction, note = await memory.remember(OLD), (await memory.use("note", text=OLD))["id"]
    await memory.command("memory_promote", id=instruction)
    for id, text, code in [
        (instruction, NEW, "not_evidence"),
        (await memory.remember("Elsewhere.", cwd=other), NEW, "unknown_memory"),
        (await memory.remember("Everywhere.", scope="user"), NEW, "bad_arguments"),
        (note, OLD.upper(), "bad_arguments"),
    ]:
        assert (await memory.refusal(memory.remember(text, supersedes=id))).code == code
    assert await memory.texts("16") == []

    await memory.command("memory_reject", id=await memory.remember("Use SQLite."))
    assert (await memory.use("remember", text="Use SQLite.", supersedes=note))["superseded"] == []
    assert (await memory.use("remember", text=NEW, supersedes=note))["superseded"] == [note]
    assert await memory.texts("") == [OLD]


async def test_an_import_keeps_the_link_though_the_ids_change(memory, tmp_path):
    (other := tmp_path / "other").mkdir()
    await memory.remember(NEW, supersedes=await memory.remember(OLD))
    exported = (await memory.command("memory_export", everywhere=False, after=0))["entries"]
    await memory.command("memory_import", cwd=other, lines="\n".join(map(json.dumps, exported)))
    old, new = (await memory.command("memory_export", cwd=other, everywhere=False, after=0))["entries"]
    assert old["superseded_by"] == new["id"] != exported[1]["id"]
    assert await memory.texts("postgres", cwd=other) == [NEW]
