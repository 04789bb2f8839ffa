"""The real embedding model, fetched once into `.cache/`: `configure(search={"model": model_folder()})`."""

import fcntl
import os
import subprocess
import sys
from pathlib import Path

from keelson_mcp.embeddings import pins
from keelson_mcp.embeddings.loader import HUB_DEFAULTS
from keelson_mcp.settings.config import SearchSettings

FOLDER = Path(__file__).resolve().parents[2] / ".cache" / "model"


def model_folder():
    FOLDER.parent.mkdir(exist_ok=True)
    with FOLDER.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not FOLDER.exists():
            name, draft = SearchSettings().model, FOLDER.with_suffix(".new")
            command = [sys.executable, "-m", "keelson_mcp.embeddings.download"]
            env = HUB_DEFAULTS | dict(os.environ) | {"HF_HUB_OFFLINE": "0"}
            subprocess.run([*command, name, pins.BUILT_IN[name].revision, draft], env=env, check=True)
            pins.require(draft, pins.BUILT_IN[name])
            draft.rename(FOLDER)
    return str(FOLDER)
