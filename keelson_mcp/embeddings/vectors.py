"""Loads sqlite-vec into a connection."""

from functools import cache
from importlib.util import find_spec
from pathlib import Path

import apsw


@cache
def _library() -> str:
    # Importing the package would import numpy, which the host has no other use for.
    spec = find_spec("sqlite_vec")
    assert spec and spec.origin, "sqlite-vec is a dependency"
    return str(Path(spec.origin).with_name("vec0"))


def with_vectors(db: apsw.Connection) -> apsw.Connection:
    """The same connection, which now has sqlite-vec. SQL itself still cannot load extensions."""
    if not db.execute("SELECT count(*) FROM pragma_module_list WHERE name = 'vec0'").get:
        db.config(apsw.SQLITE_DBCONFIG_ENABLE_LOAD_EXTENSION, 1)
        try:
            db.load_extension(_library())
        finally:
            db.config(apsw.SQLITE_DBCONFIG_ENABLE_LOAD_EXTENSION, 0)
    return db
