"""Downloads the embedding model once, runs it in its own process while needed, and retries if it fails.

Creating an `Embedder` starts nothing. Each `env` argument is the caller's environment, from which a download
takes its proxy, its certificates and `HF_ENDPOINT`.
"""

import asyncio
import base64
import contextlib
import os
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

import anyio

from keelson_mcp.contract.json import well_formed
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.embeddings.loader import ModelLoader
from keelson_mcp.embeddings.pins import BUILT_IN, pin_file
from keelson_mcp.embeddings.process import ModelFailed, ModelProcess
from keelson_mcp.guardian import Guardian
from keelson_mcp.settings.home import Home
from keelson_mcp.system.tasks import Tasks

Env = Mapping[str, str]
NO_ENV: Env = {}
Progress = Callable[[int, int, str], object]
"""Called with the amount done, the total and a message."""

BATCH = 32
"""Texts per request. A query waits behind at most this many."""
IDLE_SECONDS = 300.0
LOAD_SECONDS = 15.0
FIRST_RETRY_SECONDS, LAST_RETRY_SECONDS = 30.0, 1800.0
_MAX_CHARACTERS = 4000
_Request = tuple[list[str], asyncio.Future[list[bytes]]]
_OFF = "The embedding model is turned off by `model = false` in [search]."


class Model(NamedTuple):
    fingerprint: str
    """A hash of the model's files. Vectors from different fingerprints are not comparable."""
    dimensions: int


class State(NamedTuple):
    state: Literal["off", "absent", "fetching", "failed", "ready"]
    """Ready means on disk, whether or not it is loaded."""
    message: str
    remedy: str = ""


@dataclass
class _Attempt:
    """One attempt to run a model: its download, if it needs one, and then its process."""

    name: str
    task: asyncio.Task[None] = field(init=False)
    settled: asyncio.Event = field(default_factory=asyncio.Event)
    """Set once the model is loaded or the attempt has ended."""
    model: Model | None = None
    failure: Refusal | None = None
    ended: bool = False
    fetched: tuple[int, int] = (0, 0)
    requests: asyncio.Queue[_Request] = field(default_factory=asyncio.Queue)

    def advance(self, done: int, total: int) -> None:
        self.fetched = done, total

    def loaded_model(self) -> Model:
        if self.ended or self.model is None:
            raise self.refusal()
        return self.model

    def refusal(self) -> Refusal:
        if self.failure:
            return Refusal(*self.failure.args)
        return Refusal("model_changed", "The embedding model was being changed.", "Try again.")


class Embedder:
    def __init__(
        self, home: Home, guardian: Guardian, configured_name: Callable[[], str | Literal[False]]
    ) -> None:
        self._home, self._configured_name = home, configured_name
        self._models = ModelLoader(guardian, home)
        self._tasks = Tasks()
        self._attempt: _Attempt | None = None
        self._backoff = self._retry_at = 0.0

    async def close(self) -> None:
        await self._tasks.close()

    def state(self) -> State:
        """Report the model's state without starting anything."""
        name = self._configured_name()
        if not name:
            return State("off", _OFF)
        attempt = self._attempt if self._attempt and self._attempt.name == name else None
        if attempt and attempt.failure:
            return State("failed", attempt.failure.message, attempt.failure.remedy)
        if os.path.isdir(self._folder(name)):
            return State("ready", f"The embedding model {name} is on disk.")
        if _is_folder(name):
            refusal = _unusable(name, self._folder(name), "there is no such folder")
            return State("failed", refusal.message, refusal.remedy)
        if attempt and not attempt.ended:
            return State("fetching", f"The embedding model {name} is still being downloaded.")
        return State("absent", f"The embedding model {name} will be downloaded when a search needs it.")

    async def fetch(self, progress: Progress | None = None, *, env: Env = NO_ENV) -> Model:
        """Download and load the model now, even just after a failure. Raises `Refusal`."""
        self._retry_at = 0
        attempt, reported = self._ensure_started(env), (0, 0)
        while True:
            with anyio.move_on_after(0.2):
                await attempt.settled.wait()
            if progress and attempt.fetched != reported:
                progress(*(reported := attempt.fetched), f"Downloading {attempt.name}")
            if attempt.settled.is_set():
                return attempt.loaded_model()

    async def loaded(self, env: Env = NO_ENV) -> Model:
        """Wait for the model without a time limit, for background work. Raises `Refusal`."""
        attempt = self._ensure_started(env)
        await attempt.settled.wait()
        return attempt.loaded_model()

    async def ready(self, env: Env = NO_ENV) -> Model:
        """Return the model if it is on disk and loads in time. Otherwise refuse, while it keeps loading."""
        attempt = self._ensure_started(env)
        if not attempt.settled.is_set():
            if self._needs_download(attempt.name):
                raise Refusal("model_pending", self.state().message)
            with anyio.move_on_after(LOAD_SECONDS):
                await attempt.settled.wait()
        if not attempt.settled.is_set():
            raise Refusal("model_pending", f"The embedding model {attempt.name} is still loading.")
        return attempt.loaded_model()

    async def embed(self, model: Model, texts: Sequence[str]) -> list[bytes]:
        """Return float32 unit vectors from exactly this model. Raises `Refusal`."""
        vectors: list[bytes] = []
        for at in range(0, len(texts), BATCH):
            attempt = self._attempt
            assert attempt, "a `Model` comes from an attempt"
            if attempt.name != self._configured_name() or attempt.loaded_model() != model:
                raise attempt.refusal()
            answer: asyncio.Future[list[bytes]] = asyncio.get_running_loop().create_future()
            batch = [well_formed(text[:_MAX_CHARACTERS]) for text in texts[at : at + BATCH]]
            attempt.requests.put_nowait((batch, answer))
            either: list[asyncio.Future[Any]] = [answer, attempt.task]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            if not answer.done():
                raise attempt.refusal()
            vectors += answer.result()
        return vectors

    def _folder(self, name: str) -> Path:
        if _is_folder(name):
            return Path(name).expanduser()
        return self._home.root / "caches" / "models" / name.replace("/", "--")

    def _needs_download(self, name: str) -> bool:
        return not _is_folder(name) and not os.path.isdir(self._folder(name))

    def _ensure_started(self, env: Env) -> _Attempt:
        name, attempt = self._configured_name(), self._attempt
        if attempt and attempt.name != name:
            attempt.task.cancel()
            attempt.ended, attempt.failure = True, None
            self._backoff = 0
        if not name:
            raise Refusal("model_off", _OFF)
        if attempt and (not attempt.ended or (attempt.failure and time.monotonic() < self._retry_at)):
            return attempt
        attempt = self._attempt = _Attempt(name)
        attempt.task = self._tasks.start(self._run(attempt, env))
        attempt.task.add_done_callback(lambda _: attempt.settled.set())
        return attempt

    async def _run(self, attempt: _Attempt, env: Env) -> None:
        folder = self._folder(attempt.name)
        pinned_as = None if _is_folder(attempt.name) else attempt.name
        try:
            if self._needs_download(attempt.name):
                await self._models.download(attempt.name, folder, env, attempt.advance)
            async with contextlib.AsyncExitStack() as stack:
                try:
                    worker = await self._models.load(folder, stack, pinned_as)
                    attempt.model = Model(**await worker.receive())
                    attempt.settled.set()
                    await self._serve(attempt, worker)
                except ModelFailed as error:
                    self._fail(attempt, _unusable(attempt.name, folder, str(error)))
                finally:
                    attempt.ended = True
        except ModelFailed as error:
            remedy = (
                "It is tried again later, or now with `keelson-mcp memory model`. "
                "Offline, set `model` in [search] to a folder that holds it, or to false."
            )
            if pin_file(folder).exists() and attempt.name not in BUILT_IN:
                remedy += f" To accept other files than its first download's, delete {pin_file(folder)}."
            message = f"The embedding model {attempt.name} could not be fetched: {str(error).rstrip('.')}."
            self._fail(attempt, Refusal("model_unavailable", message, remedy))
        finally:
            attempt.ended = True

    async def _serve(self, attempt: _Attempt, worker: ModelProcess) -> None:
        while True:
            try:
                async with asyncio.timeout(IDLE_SECONDS):
                    texts, answer = await attempt.requests.get()
            except TimeoutError:
                if attempt.requests.empty():
                    return
                continue
            answer.set_result([base64.b64decode(each) for each in (await worker.request(texts))["vectors"]])
            self._backoff = 0

    def _fail(self, attempt: _Attempt, failure: Refusal) -> None:
        attempt.failure = failure
        # The first time that a working process fails, it may restart at once.
        grace = attempt.model is not None and not self._backoff
        self._backoff = min(max(2 * self._backoff, FIRST_RETRY_SECONDS), LAST_RETRY_SECONDS)
        self._retry_at = 0 if grace else time.monotonic() + self._backoff


def _is_folder(name: str) -> bool:
    return name.startswith(("/", "~/"))


def _unusable(name: str, folder: Path, cause: str) -> Refusal:
    remedy = "Correct `model` in [search]." if _is_folder(name) else f"If this lasts, delete {folder}."
    return Refusal("model_unavailable", f"The embedding model {name} failed: {cause.rstrip('.')}.", remedy)


def lexical_note(refusal: Refusal) -> str:
    return f"Matched by words only. {refusal}"
