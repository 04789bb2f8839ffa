import asyncio
import hashlib
import os
import shutil
import signal
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.embeddings import embedder as embedding
from keelson_mcp.embeddings.pins import BUILT_IN
from keelson_mcp.settings.config import SearchSettings
from tests.support.embedding import model_folder

COMMIT = "c0" * 20
DEFAULT = SearchSettings().model


@pytest.fixture
def hub():
    """Hugging Face on loopback. It answers with `status`, once it is `open`."""

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            server.asked += 1
            server.open.wait()
            revision, _, name = self.path.partition("/resolve/")[2].partition("/")
            body = (folder / name).read_bytes() + (server.padding if name == "tokenizer.json" else b"")
            self.send_response_only(server.status)
            self.send_header("x-repo-commit", revision.replace("main", COMMIT))
            self.send_header("etag", hashlib.sha256(body).hexdigest())
            self.send_header("content-length", str(len(body)))
            self.end_headers()
            server.revisions.append(revision)
            return body

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

    folder = Path(model_folder())
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.status, server.asked, server.open = 200, 0, threading.Event()
        server.revisions, server.padding = [], b""
        server.env = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}"}
        threading.Thread(target=server.serve_forever, args=(0.02,)).start()
        yield server
        server.open.set()
        server.shutdown()


def workers(search):
    return [
        process
        for process in search.guardian._processes
        if "keelson_mcp.embeddings.worker" in process.plan.argv
    ]


async def test_the_default_is_fetched_at_its_revision_and_held_to_its_hashes(search, hub):
    search.model, hub.padding = DEFAULT, b" "
    hub.open.set()
    with pytest.raises(Refusal, match=r"sha256 of tokenizer.json is not the pinned one"):
        await search.embedder.fetch(env=hub.env)
    assert set(hub.revisions) == {BUILT_IN[DEFAULT].revision}
    assert list((search.home.root / "caches/models").iterdir()) == []
    hub.padding = b""
    assert (await search.embedder.fetch(env=hub.env)).dimensions == 384
    folder = search.home.root / "caches/models" / DEFAULT.replace("/", "--")
    files = {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}
    assert files == set(BUILT_IN[DEFAULT].sha256)


async def test_another_model_is_held_to_its_first_download(search, hub):
    search.model = "some/model"
    hub.open.set()
    await search.embedder.fetch(env=hub.env)
    await search.stop()
    shutil.rmtree(search.home.root / "caches/models/some--model")
    search.start()
    hub.padding = b" "
    with pytest.raises(Refusal, match=r"not the pinned one.*delete"):
        await search.embedder.fetch(env=hub.env)
    assert hub.revisions[0] == "main" and set(hub.revisions[1:]) == {COMMIT}


async def test_an_earlier_download_works_as_it_is_until_its_files_change(search):
    search.model, folder = DEFAULT, search.home.root / "caches/models" / DEFAULT.replace("/", "--")
    tokenizer = shutil.copytree(model_folder(), folder) / "tokenizer.json"
    tokenizer.write_bytes(tokenizer.read_bytes() + b" ")
    assert await search.embedder.fetch(env={"HF_HUB_OFFLINE": "1"})
    await search.stop()
    tokenizer.write_bytes(tokenizer.read_bytes() + b" ")
    search.start()
    with pytest.raises(Refusal, match="not the pinned one"):
        await search.embedder.fetch()


async def test_the_process_is_confined_and_reads_a_folder_of_links(search, tmp_path):
    (folder := tmp_path / "snapshot/onnx").mkdir(parents=True)
    for name in BUILT_IN[DEFAULT].sha256:
        (folder.parent / name).symlink_to(Path(model_folder(), name))
    search.model = str(folder.parent)
    await search.embedder.fetch()
    [worker] = workers(search)
    assert worker.enforcement.files and worker.enforcement.network
    assert not worker.plan.profile.can_read(str(search.home.database))


async def test_nothing_waits_for_the_download_and_a_failure_is_remembered(search, hub):
    search.model, hub.status = "some/model", 503
    assert search.embedder.state().state == "absent"
    search.index.put("a", "The database listens on 5433", "p", env=hub.env)
    found = await search.index.search("database", ["p"], 1, env=hub.env)
    assert (found.ids, found.mode) == (["a"], "lexical") and "being downloaded" in found.note

    hub.open.set()
    with pytest.raises(Refusal, match="answered 503"):
        await search.embedder.loaded(hub.env)
    assert "answered 503" in (await search.index.search("database", ["p"], 1, env=hub.env)).note
    assert (hub.asked, search.embedder.state().state) == (1, "failed")

    hub.status, reported = 200, []
    await search.embedder.fetch(lambda done, total, _: reported.append(done / total), env=hub.env)
    assert reported == sorted(reported) and reported[-1] == 1
    assert (await search.index.search("postgres", ["p"], 1)).ids == ["a"]


async def test_the_process_is_replaced_if_it_dies_and_leaves_when_idle(search, monkeypatch):
    search.model = model_folder()
    model = await search.embedder.fetch()
    [alone] = await search.embedder.embed(model, ["a cat"])
    os.kill(workers(search)[0].pid, signal.SIGKILL)
    with pytest.raises(Refusal, match="its process ended"):
        await search.embedder.embed(model, ["a cat"])

    assert await search.embedder.ready() == model
    monkeypatch.setattr(embedding, "IDLE_SECONDS", 0.01)
    assert (await search.embedder.embed(model, ["a cat", "dog " * 9000]))[0] == alone
    async with asyncio.timeout(20):
        await search.embedder._attempt.task
    assert (workers(search), search.embedder.state().state) == ([], "ready")


async def test_a_folder_without_a_model_is_named(search, tmp_path):
    search.model = str(tmp_path)
    assert f"{tmp_path} should hold tokenizer.json" in (await search.tools.search("x", {}, 1)).note


def test_a_host_loads_nothing_of_it_and_doctor_names_a_missing_folder(keelson):
    keelson.configure(search={"model": "/no/such/model"})
    keelson.connect().names()
    done = keelson.run("doctor")
    assert done.returncode == 1 and "no such folder" in " ".join(done.stdout.split())
    maps = Path(f"/proc/{keelson.pid()}/maps").read_text()
    assert [name for name in ("numpy", "onnxruntime", "vec0") if name in maps] == []


async def test_tools_are_embedded_after_a_first_search_that_did_not_wait(search, hub):
    search.model, tools = "some/model", {"mcp__sky__forecast": {"description": "The weather."}}
    assert (await search.tools.search("weather", tools, 1, env=hub.env)).mode == "lexical"
    hub.open.set()
    async with asyncio.timeout(60):
        await search.tools._tool_lists[0].filling
    assert search.db.execute("SELECT count(*) FROM tool_vectors").get == 1
