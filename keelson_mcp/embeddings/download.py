"""The process that downloads a model from Hugging Face: `python -m … NAME REVISION FOLDER`.

It prints JSON lines: `{"done", "total"}` as bytes arrive, then `{"revision"}` or `{"error"}`.
"""

import shutil
import sys
from contextlib import nullcontext
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from huggingface_hub import constants, get_hf_file_metadata, hf_hub_download, hf_hub_url
from huggingface_hub.errors import HfHubHTTPError

from keelson_mcp.embeddings.model_files import TOKENIZER, WEIGHTS
from keelson_mcp.embeddings.replies import reply, reporting_errors
from keelson_mcp.system.atomic_write import sync

_HOST = urlsplit(constants.ENDPOINT).hostname


class _ProgressBar(nullcontext[Any]):
    """Takes the place of tqdm's bar, and reports to the host."""

    def __init__(self, total: int | None, initial: int, **style: object) -> None:
        super().__init__(self)
        self._done, self._total = initial, total or 0

    def update(self, size: int) -> None:
        self._done += size
        reply(done=self._done, total=max(self._total, self._done))


def _save(model: str, revision: str, name: str, folder: Path, progress: Any = None) -> str | None:
    """Download one file and return its commit, or None if there is no such file."""
    try:
        # This lookup fails at once when the Hub is unreachable, where the download would keep retrying.
        url = hf_hub_url(model, name, revision=revision)
        found = get_hf_file_metadata(url, token=False, timeout=constants.HF_HUB_ETAG_TIMEOUT)
        commit = found.commit_hash or revision
        hf_hub_download(model, name, revision=commit, local_dir=folder, token=False, tqdm_class=progress)
    except HfHubHTTPError as error:
        if (status := error.response.status_code) == 404:
            return None
        raise ValueError(f"{_HOST} answered {status} for {name}") from None
    sync(folder / name)
    return commit


def fetch(model: str, revision: str, folder: Path) -> str:
    commit = _save(model, revision, TOKENIZER, folder)
    if not (commit and any(_save(model, commit, name, folder, _ProgressBar) for name in WEIGHTS)):
        raise ValueError(f"{_HOST} has no such model with {TOKENIZER} and ONNX weights at {revision}")
    shutil.rmtree(folder / ".cache")  # The library's own records. The pin replaces them.
    return commit


if __name__ == "__main__":
    # With the default of 10 MiB, a slow connection would be silent for so long that the host gives up.
    constants.DOWNLOAD_CHUNK_SIZE = 1 << 20
    with reporting_errors():
        reply(revision=fetch(sys.argv[1], sys.argv[2], Path(sys.argv[3])))
