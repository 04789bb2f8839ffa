"""The real embedding model, fetched once into `.cache/`: `configure(search={"model": model_folder()})`."""

import fcntl
from pathlib import Path

from keelson_mcp.embeddings import download, pins
from keelson_mcp.settings.config import SearchSettings

FOLDER = Path(__file__).resolve().parents[2] / ".cache" / "model"


def model_folder():
    FOLDER.parent.mkdir(exist_ok=True)
    with FOLDER.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not FOLDER.exists():
            name, draft = SearchSettings().model, FOLDER.with_suffix(".new")
            download.fetch(name, pins.BUILT_IN[name].revision, draft)
            pins.require(draft, pins.BUILT_IN[name])
            draft.rename(FOLDER)
    return str(FOLDER)
