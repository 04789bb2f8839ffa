"""The process that fetches a model's files from Hugging Face: `python -m … NAME REVISION FOLDER`.

It prints JSON lines: `{"done", "total"}` as bytes arrive, then `{"revision"}` or `{"error"}`.
"""

import json
import os
import re
import sys
from pathlib import Path

import httpx2

from keelson_mcp.embeddings.model_files import TOKENIZER, WEIGHTS

_CHUNK_BYTES = 1 << 20


def _say(**message: object) -> None:
    print(json.dumps(message), flush=True)


def _save(client: httpx2.Client, revision: str, name: str, folder: Path) -> str | None:
    """The commit that it came from, or else `revision`. None if there is no such file."""
    with client.stream("GET", f"{revision}/{name}") as response:
        if response.status_code == 404:
            return None
        if not response.is_success:
            raise ValueError(f"{client.base_url.host} answered {response.status_code} for {name}")
        total = int(response.headers.get("content-length", 0))
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        with (folder / name).open("wb") as file:
            for chunk in response.iter_bytes(_CHUNK_BYTES):
                file.write(chunk)
                if name != TOKENIZER:
                    _say(done=file.tell(), total=max(total, file.tell()))
            file.flush()
            os.fsync(file.fileno())
    commit: str = [*response.history, response][0].headers.get("x-repo-commit", "")
    return commit if re.fullmatch(r"[0-9a-f]{40}", commit) else revision


def fetch(model: str, revision: str, folder: Path) -> str:
    hub = os.environ.get("HF_ENDPOINT", "https://huggingface.co").rstrip("/")
    with httpx2.Client(base_url=f"{hub}/{model}/resolve/", follow_redirects=True, timeout=60) as web:
        commit = _save(web, revision, TOKENIZER, folder)
        if not (commit and any(_save(web, commit, name, folder) for name in WEIGHTS)):
            lack = f"no such model with {TOKENIZER} and ONNX weights at {revision}"
            raise ValueError(f"{web.base_url.host} has {lack}")
    return commit


if __name__ == "__main__":
    try:
        _say(revision=fetch(sys.argv[1], sys.argv[2], Path(sys.argv[3])))
    except Exception as error:  # The host shows it as the cause.
        _say(error=str(error)[:300] or type(error).__name__)
