import shutil
import tarfile
from contextlib import closing
from pathlib import Path

import apsw
import pytest

from keelson_mcp.database.connection import connect
from keelson_mcp.features.memory import index as indexing
from tests.support.embedding import model_folder

FACTS = {
    "port": "The database listens on 5433",
    "style": "Indent with tabs, NOT spaces",
    "cafe": "Le café ouvre à Zürich",
    "tokyo": "本番サーバーは東京にあります",
    "osaka": "予備のサーバーは大阪にあります",
    "seoul": "데이터베이스는 서울에 있습니다",
}
QUERIES = {
    '"databases': "port",
    "NOT": "style",
    "text: tabs* ^(": "style",
    "CAFE zurich": "cafe",
    "東京": "tokyo",
    "大阪": "osaka",
    "서울": "seoul",
    "5433\0\ud800": "port",
}


def fill(search):
    for id, text in FACTS.items():
        search.index.put(id, text, "p")


async def first(search, query):
    return (await search.index.search(query, ["p"], 3)).ids[0]


async def test_queries_are_text_with_and_without_the_model(search):
    fill(search)
    found = await search.index.search("postgres", ["p"], 3)
    assert (found.mode, found.ids) == ("lexical", []) and "turned off" in found.note
    for search.model in (False, model_folder()):
        assert {query: await first(search, query) for query in QUERIES} == QUERIES
        assert (await search.index.search(" ", ["p"], 3)).ids == []
    found = await search.index.search("postgres connection", ["p"], 3)
    assert (found.mode, found.ids[0], found.note) == ("fused", "port", "")


async def test_a_write_goes_with_its_transaction(search):
    fill(search)
    with pytest.raises(ZeroDivisionError), search.db:
        search.index.delete("port")
        search.index.put("style", "database", "p")
        raise ZeroDivisionError
    assert (await search.index.search("database", ["p"], 3)).ids == ["port"]


async def test_deleting_leaves_no_text_term_or_vector_in_the_file(search):
    search.model = model_folder()
    fill(search)
    search.index.put("x", "the xylophonic marmoset", "p")
    await search.index.catch_up()
    vector = search.db.execute("SELECT vector FROM search_vectors ORDER BY key DESC LIMIT 1").get
    traces = [
        b"xylophon",
        b"marmoset",
        vector,
        search.db.execute("SELECT vec_quantize_binary(?)", [vector]).get,
    ]

    def left():
        search.db.wal_checkpoint(mode=apsw.SQLITE_CHECKPOINT_TRUNCATE)
        return [trace in search.home.database.read_bytes() for trace in traces]

    assert all(left())
    search.index.delete("x")
    assert not any(left())
    with closing(connect(search.home.database)) as plain:
        assert plain.pragma("integrity_check") == "ok"


async def test_a_large_partition_neither_crowds_out_nor_leaks_into_a_small_one(search, monkeypatch):
    monkeypatch.setattr(indexing, "CANDIDATES", 4)
    monkeypatch.setattr(indexing, "POSTINGS", 4)
    for number in range(40):
        search.index.put(f"big{number}", "deploy", "big")
    search.index.put("mine", "We deploy on Fridays, after the tests", "small")
    for search.model in (False, model_folder()):
        assert (await search.index.search("deploy", ["small"], 2)).ids == ["mine"]
        assert len((await search.index.search("deploy", ["big"], 2)).ids) == 2
    search.index.put("odd", "The cat sleeps", "big")
    assert (await search.index.search("kitten", ["big"], 1)).ids == ["odd"]


async def test_vectors_catch_up_after_a_restart_and_follow_the_model(search, tmp_path, monkeypatch):
    fill(search)
    await search.stop()
    search.model = model_folder()
    search.start()
    assert await first(search, "postgres connection") == "port"

    other = Path(shutil.copytree(model_folder(), tmp_path / "other"))
    with (other / "tokenizer.json").open("a") as file:
        file.write("\n")
    search.model = str(other)
    await search.index.catch_up()
    assert search.db.execute("SELECT DISTINCT generation FROM search_entries").get == 2
    assert await first(search, "postgres connection") == "port"

    monkeypatch.setattr(search.index, "_store", lambda *_: search.index._tasks.cancel())
    search.index.put("new", "Releases are signed by the quartermaster", "p")
    found = await search.index.search("quartermaster", ["p"], 3)
    assert found.ids[0] == "new" and "1 of the memories" in found.note


async def test_a_backup_of_a_home_with_vectors_can_be_searched(search, keelson):
    search.model = model_folder()
    fill(search)
    await search.index.catch_up()
    search.db.execute("VACUUM INTO ?", [str(keelson.home / "host.db")])
    with tarfile.open(keelson.data("backup")["path"]) as archive:
        [name] = [name for name in archive.getnames() if name.endswith("host.db")]
        (copy := keelson.root / "copy.db").write_bytes(archive.extractfile(name).read())
    with closing(connect(copy)) as db:
        assert (await indexing.MemoryIndex(db, search.embedder).search("postgres", ["p"], 1)).ids == ["port"]


async def test_strong_words_take_a_place_from_meaning_and_weak_ones_do_not(search, monkeypatch):
    monkeypatch.setattr(indexing, "RARE", 3)
    search.model = model_folder()
    for number in range(8):
        search.index.put(f"near{number}", f"The build fails with a network error {number}", "p")
        search.index.put(f"weak{number}", f"Bake sourdough overnight, {number} loaves of rye", "p")
    missed = {"ERR_X91": "code", "quokka": "word", "東京駅": "cjk"}
    for clue, id in missed.items():
        search.index.put(id, f"Lunch is soup, salad and cake at {clue} with the choir", "p")
    search.index.put("apart", "Tea with x91 and cake; to err is human", "p")

    async def others(query):
        return [id for id in (await search.index.search(query, ["p"], 4)).ids if not id.startswith("near")]

    assert await others("the build fails with a network error overnight") == []
    for clue, id in missed.items():
        assert id in await others(f"the build fails with a network error {clue}")
        assert (await search.index.search(clue, ["p"], 1)).ids == [id]
    assert "apart" not in await others("the build fails with a network error ERR_X91")
