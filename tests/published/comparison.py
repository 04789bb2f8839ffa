"""Turns results and files into text, and finds where two runs differ."""

import contextlib
import difflib
import hashlib
import json
import re
import shutil
import sqlite3
import tempfile
import zipfile
from fnmatch import fnmatch
from pathlib import Path

NEVER_COMPARED = [".cache/*", "*/.git/index", "*.db-wal", "*.db-shm"]
"""Caches; git's record of inodes and times; and SQLite's journals, which are read with their database."""


def record(server, replies, files):
    """What a run gave and left, as text under `call N` and `~/PATH`."""
    texts = {f"call {n}": json.dumps(reply, indent=1, sort_keys=True) for n, reply in enumerate(replies, 1)}
    for name, path in sorted(files.items()):
        if not any(fnmatch(name, pattern) for pattern in NEVER_COMPARED + server.ignores):
            key = _masked(server, f"~/{name}")
            while key in texts:  # Two names may differ only in what varies.
                key += "'"
            texts[key] = _contents(path)
    return {key: _masked(server, text) for key, text in texts.items()}


def differences(direct, other):
    """A diff for each call or file that differs."""
    found = {}
    for key in direct | other:
        if direct.get(key) != other.get(key):
            sides = (
                run.get(key, "(no such file)").replace("\\n", "\n").split("\n") for run in (direct, other)
            )
            lines = list(difflib.unified_diff(*sides, lineterm="", n=1))[2:]
            found[key] = "\n".join(line[:400] for line in lines[:40])
    return found


def _masked(server, text):
    for pattern in server.varies:
        text = re.sub(pattern, "*", text)
    return text


def _contents(path):
    if path.is_symlink():
        return f"link to {path.readlink()}"
    data = path.read_bytes()
    if data.startswith(b"SQLite format 3\0"):
        return _rows(path)
    if data.startswith(b"PK\3\4"):
        with zipfile.ZipFile(path) as archive:
            return "\n".join(f"{name}\n{_text(archive.read(name))}" for name in sorted(archive.namelist()))
    return _text(data)


def _text(data):
    try:
        return data.decode().replace("><", ">\n<")
    except UnicodeDecodeError:
        return f"{len(data)} bytes, sha256 {hashlib.sha256(data).hexdigest()}"


def _rows(path):
    """From a copy, since opening a database can change it."""
    with tempfile.TemporaryDirectory() as folder:
        for part in path.parent.glob(f"{path.name}*"):
            shutil.copy(part, folder)
        with contextlib.closing(sqlite3.connect(Path(folder, path.name))) as database:
            return "\n".join(database.iterdump())
