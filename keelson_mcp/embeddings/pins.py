"""The revision and the hashes that a downloaded model must match. These functions read the disk."""

import hashlib
import json
from pathlib import Path
from typing import NamedTuple

from keelson_mcp.embeddings.model_files import TOKENIZER, weights_in
from keelson_mcp.system.atomic_write import replace_file

UNKNOWN_REVISION = "main"


class Pin(NamedTuple):
    revision: str
    sha256: dict[str, str]
    """By file."""


BUILT_IN = {
    "Xenova/all-MiniLM-L6-v2": Pin(
        "751bff37182d3f1213fa05d7196b954e230abad9",
        {
            TOKENIZER: "da0e79933b9ed51798a3ae27893d3c5fa4a201126cef75586296df9b4d2c62a0",
            "onnx/model_quantized.onnx": "afdb6f1a0e45b715d0bb9b11772f032c399babd23bfc31fed1c170afc848bdb1",
        },
    )
}


def pin_file(folder: Path) -> Path:
    """The pin is outside the model's folder, so that a second download must match the first."""
    return folder.with_name(f"{folder.name}.pin.json")


def recorded(folder: Path) -> Pin | None:
    try:
        return Pin(**json.loads(pin_file(folder).read_bytes()))
    except FileNotFoundError:
        return None
    except (ValueError, TypeError):
        raise ValueError(f"{pin_file(folder)} is damaged") from None


def record(folder: Path, pin: Pin) -> None:
    replace_file(pin_file(folder), json.dumps(pin._asdict()).encode())


def hashes(folder: Path) -> dict[str, str]:
    """The hashes of the files that would be loaded."""
    found = {}
    for path in (folder / TOKENIZER, weights_in(folder)):
        if path and path.is_file():
            with path.open("rb") as file:
                found[str(path.relative_to(folder))] = hashlib.file_digest(file, "sha256").hexdigest()
    return found


def require(folder: Path, pin: Pin) -> None:
    """Raises `ValueError` unless the folder holds the pinned files."""
    if differing := sorted({name for name, _ in hashes(folder).items() ^ pin.sha256.items()}):
        raise ValueError(f"the sha256 of {' and '.join(differing)} is not the pinned one")


def verify(name: str, folder: Path) -> None:
    """Check a model before each load. A download that has no pin yet is pinned as it is."""
    if pin := recorded(folder):
        require(folder, pin)
    elif len(found := hashes(folder)) == 2:
        known = BUILT_IN.get(name)
        record(folder, known if known and known.sha256 == found else Pin(UNKNOWN_REVISION, found))
