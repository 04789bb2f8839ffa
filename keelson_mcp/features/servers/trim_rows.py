"""Keeps the servers' tables from growing without limit."""

import apsw


def keep_newest(db: apsw.Connection, table: str, limit: int, **columns: str) -> None:
    """Of the rows that have these column values, delete all but the newest `limit`."""
    where = " AND ".join(f"{name} = ?" for name in columns) or "TRUE"
    older = f"SELECT rowid FROM {table} WHERE {where} ORDER BY rowid DESC LIMIT -1 OFFSET ?"
    db.execute(f"DELETE FROM {table} WHERE rowid IN ({older})", (*columns.values(), limit))
