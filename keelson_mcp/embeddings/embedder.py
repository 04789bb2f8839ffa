"""The embedding model's life: fetched once, run in a process of its own while wanted, retried if it fails.

Making an `Embedder` does nothing. Its `env` arguments are the caller's environment, from which a download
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
"""Told how much is done, of how much, and of what."""

BATCH = 32
"""Texts in one request, and so the most that a query waits behind."""
IDLE_SECONDS = 300.0
LOAD_SECONDS = 15.0
FIRST_RETRY_SECONDS, LAST_RETRY_SECONDS = 30.0, 1800.0
_MAX_CHARACTERS = 4000
_OFF = "The embedding model is turned off by `model = false` in [search]."


class Model(NamedTuple):
    fingerprint: str
    """Of its files. Vectors of different fingerprints are not comparable."""
    dimensions: int


class State(NamedTuple):
    state: Literal["off", "absent", "fetching", "failed", "ready"]
    """Ready means on disk, whether or not it is loaded."""
    message: str
    remedy: str = ""


@dataclass
class _Life:
    """One attempt to have a model: its download, if it needs one, and then its process."""

    name: str
    task: asyncio.Task[None] = field(init=False)
    settled: asyncio.Event = field(default_factory=asyncio.Event)
    """Set once it is loaded, or over."""
    model: Model | None = None
    failure: Refusal | None = None
    over: bool = False
    fetched: tuple[int, int] = (0, 0)
    requests: "asyncio.Queue[tuple[list[str], asyncio.Future[list[bytes]]]]" = field(
        default_factory=asyncio.Queue
    )

    def advance(self, done: int, total: int) -> None:
        self.fetched = done, total


class Embedder:
    def __init__(self, home: Home, guardian: Guardian, choice: Callable[[], str | Literal[False]]) -> None:
        self._home, self._choice = home, choice
        self._models = ModelLoader(guardian, home)
        self._tasks = Tasks()
        self._life: _Life | None = None
        self._pause = self._retry_at = 0.0

    async def close(self) -> None:
        await self._tasks.close()

    def state(self) -> State:
        """How things stand. Asking starts nothing."""
        name = self._choice()
        if not name:
            return State("off", _OFF)
        life = self._life if self._life and self._life.name == name else None
        if life and life.failure:
            return State("failed", life.failure.message, life.failure.remedy)
        if os.path.isdir(self._folder(name)):
            return State("ready", f"The embedding model {name} is on disk.")
        if _is_folder(name):
            refusal = _unusable(name, self._folder(name), "there is no such folder")
            return State("failed", refusal.message, refusal.remedy)
        if life and not life.over:
            return State("fetching", f"The embedding model {name} is still being downloaded.")
        return State("absent", f"The embedding model {name} will be downloaded when a search needs it.")

    async def fetch(self, progress: Progress | None = None, *, env: Env = NO_ENV) -> Model:
        """Download and load the model now, even just after a failure. Raises `Refusal`."""
        self._retry_at = 0
        life, told = self._wake(env), (0, 0)
        while True:
            await _within(0.2, life.settled)
            if progress and life.fetched != told:
                progress(*(told := life.fetched), f"Downloading {life.name}")
            if life.settled.is_set():
                return self._model_of(life)

    async def loaded(self, env: Env = NO_ENV) -> Model:
        """The model, however long that takes: for background work. Raises `Refusal`."""
        life = self._wake(env)
        await life.settled.wait()
        return self._model_of(life)

    async def ready(self, env: Env = NO_ENV, seconds: float = LOAD_SECONDS) -> Model:
        """The model, if it is on disk and loads in time. Otherwise it is on its way, and this refuses."""
        life = self._wake(env)
        if not life.settled.is_set():
            if self._needs_download(life.name):
                raise Refusal("model_pending", self.state().message)
            await _within(seconds, life.settled)
        if not life.settled.is_set():
            raise Refusal("model_pending", f"The embedding model {life.name} is still loading.")
        return self._model_of(life)

    async def embed(self, model: Model, texts: Sequence[str]) -> list[bytes]:
        """Unit vectors of float32, by that model and no other. Raises `Refusal`."""
        vectors: list[bytes] = []
        for at in range(0, len(texts), BATCH):
            life = self._life
            assert life, "a `Model` comes from a life"
            if life.name != self._choice() or self._model_of(life) != model:
                raise _ended(life)
            answer: asyncio.Future[list[bytes]] = asyncio.get_running_loop().create_future()
            batch = [well_formed(text[:_MAX_CHARACTERS]) for text in texts[at : at + BATCH]]
            life.requests.put_nowait((batch, answer))
            either: list[asyncio.Future[Any]] = [answer, life.task]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            if not answer.done():
                raise _ended(life)
            vectors += answer.result()
        return vectors

    def _model_of(self, life: _Life) -> Model:
        if life.over or life.model is None:
            raise _ended(life)
        return life.model

    def _folder(self, name: str) -> Path:
        if _is_folder(name):
            return Path(name).expanduser()
        return self._home.root / "caches" / "models" / name.replace("/", "--")

    def _needs_download(self, name: str) -> bool:
        return not _is_folder(name) and not os.path.isdir(self._folder(name))

    def _wake(self, env: Env) -> _Life:
        name, life = self._choice(), self._life
        if life and life.name != name:
            life.task.cancel()
            life.over, life.failure = True, None
            self._pause = 0
        if not name:
            raise Refusal("model_off", _OFF)
        if life and (not life.over or (life.failure and time.monotonic() < self._retry_at)):
            return life
        life = self._life = _Life(name)
        life.task = self._tasks.start(self._live(life, env))
        life.task.add_done_callback(lambda _: life.settled.set())
        return life

    async def _live(self, life: _Life, env: Env) -> None:
        folder = self._folder(life.name)
        try:
            if self._needs_download(life.name):
                await self._models.download(life.name, folder, env, life.advance)
            async with contextlib.AsyncExitStack() as stack:
                try:
                    worker = await self._models.load(
                        folder, stack, None if _is_folder(life.name) else life.name
                    )
                    life.model = Model(**await worker.hear())
                    life.settled.set()
                    await self._serve(life, worker)
                except ModelFailed as error:
                    self._fail(life, _unusable(life.name, folder, str(error)))
                finally:
                    life.over = True
        except ModelFailed as error:
            remedy = (
                "It is tried again later, or now with `keelson-mcp memory model`. "
                "Offline, set `model` in [search] to a folder that holds it, or to false."
            )
            if pin_file(folder).exists() and life.name not in BUILT_IN:
                remedy += f" To accept other files than its first download's, delete {pin_file(folder)}."
            message = f"The embedding model {life.name} could not be fetched: {str(error).rstrip('.')}."
            self._fail(life, Refusal("model_unavailable", message, remedy))
        finally:
            life.over = True

    async def _serve(self, life: _Life, worker: ModelProcess) -> None:
        while True:
            try:
                async with asyncio.timeout(IDLE_SECONDS):
                    texts, answer = await life.requests.get()
            except TimeoutError:
                if life.requests.empty():
                    return
                continue
            answer.set_result([base64.b64decode(each) for each in (await worker.ask(texts))["vectors"]])
            self._pause = 0

    def _fail(self, life: _Life, failure: Refusal) -> None:
        life.failure = failure
        # A process that had been working is started again at once, the first time.
        grace = life.model is not None and not self._pause
        self._pause = min(max(2 * self._pause, FIRST_RETRY_SECONDS), LAST_RETRY_SECONDS)
        self._retry_at = 0 if grace else time.monotonic() + self._pause


async def _within(seconds: float, event: asyncio.Event) -> None:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()


def _ended(life: _Life) -> Refusal:
    if life.failure:
        return Refusal(*life.failure.args)
    return Refusal("model_changed", "The embedding model was being changed.", "Try again.")


def _is_folder(name: str) -> bool:
    return name.startswith(("/", "~/"))


def _unusable(name: str, folder: Path, cause: str) -> Refusal:
    remedy = "Correct `model` in [search]." if _is_folder(name) else f"If this lasts, delete {folder}."
    return Refusal("model_unavailable", f"The embedding model {name} failed: {cause.rstrip('.')}.", remedy)


def lexical_note(refusal: Refusal) -> str:
    return f"Matched by words only. {refusal}"
