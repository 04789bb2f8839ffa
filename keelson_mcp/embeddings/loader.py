"""Downloads and loads a model, each in a confined process. Both raise `ModelFailed`."""

import asyncio
import contextlib
import os
import shutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import ParamSpec, TypeVar

from keelson_mcp.embeddings import pins
from keelson_mcp.embeddings.model_files import TOKENIZER, weights_in
from keelson_mcp.embeddings.process import ModelFailed, ModelProcess, running
from keelson_mcp.guardian import Guardian
from keelson_mcp.guardian.worker_process import run_module
from keelson_mcp.settings.home import Home

P = ParamSpec("P")
T = TypeVar("T")

_NETWORK = (
    *("HF_ENDPOINT", "HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"),
    *("SSL_CERT_FILE", "SSL_CERT_DIR", "HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "NO_PROXY"),
)
"""The caller's variables that a download gets."""
HUB_DEFAULTS = {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_XET": "1",  # Xet has a client and a cache of its own, and contacts other hosts.
    "HF_HUB_ETAG_TIMEOUT": "60",
    "HF_HUB_DOWNLOAD_TIMEOUT": "60",
}
_RUNTIME = {"OPENBLAS_NUM_THREADS": "1", "ORT_DISABLE_TELEMETRY": "1"}


@dataclass(frozen=True)
class ModelLoader:
    guardian: Guardian
    home: Home

    async def load(
        self, folder: Path, stack: contextlib.AsyncExitStack, pinned_as: str | None
    ) -> ModelProcess:
        """Run the model's process until `stack` closes. It can read the model, and has no network."""
        if pinned_as:
            await _on_disk(pins.verify, pinned_as, folder)
        is_cached = folder.is_relative_to(self.home.root / "caches")
        read = [folder] if is_cached else await _on_disk(_files, folder)
        start = run_module(
            self.guardian, self.home, f"{__package__}.worker", str(folder), env=_RUNTIME, read=read
        )
        return await stack.enter_async_context(running(start))

    async def download(
        self, name: str, folder: Path, env: Mapping[str, str], progress: Callable[[int, int], None]
    ) -> None:
        """Download to a draft, which becomes `folder` once its files match the pin and load."""
        if env.get("HF_HUB_OFFLINE", "").lower() in ("1", "true", "yes", "on"):
            raise ModelFailed("HF_HUB_OFFLINE is set")
        pin = pins.BUILT_IN.get(name) or await _on_disk(pins.recorded, folder)
        draft = folder.with_name(f"{folder.name}.new")
        network = HUB_DEFAULTS | {key: env[key] for key in env if key.upper() in _NETWORK and env[key]}
        revision = pin.revision if pin else pins.UNKNOWN_REVISION
        arguments = f"{__package__}.download", name, revision, str(draft)
        start = run_module(self.guardian, self.home, *arguments, env=network, write=[draft], network=True)
        try:
            await _on_disk(shutil.rmtree, draft, ignore_errors=True)
            await _on_disk(draft.mkdir, mode=0o700, parents=True)
            async with running(start) as download:
                while "revision" not in (message := await download.receive()):
                    progress(message["done"], message["total"])
            if pin:
                await _on_disk(pins.require, draft, pin)
            pin = pin or pins.Pin(message["revision"], await _on_disk(pins.hashes, draft))
            async with contextlib.AsyncExitStack() as trial:
                await (await self.load(draft, trial, None)).receive()
            await _on_disk(pins.record, folder, pin)
            await _on_disk(draft.rename, folder)
        finally:
            await asyncio.to_thread(shutil.rmtree, draft, ignore_errors=True)


def _files(folder: Path) -> list[Path]:
    """The model's files in a user's folder. Each needs a grant, as in Hugging Face's cache they are links."""
    weights = weights_in(folder)
    beside = weights.parent.glob("[!.]*") if weights else ()  # Large weights lie in several files.
    return list(filter(os.path.isfile, [folder / TOKENIZER, *beside]))


async def _on_disk(work: Callable[P, T], *args: P.args, **options: P.kwargs) -> T:
    try:
        return await asyncio.to_thread(work, *args, **options)
    except (OSError, ValueError) as error:
        raise ModelFailed(str(error)) from None
