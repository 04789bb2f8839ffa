"""Identifies calls made inside a run. It is a separate module so that using it does not load the engine."""

from dataclasses import dataclass


@dataclass(frozen=True, eq=False)
class RunOwner:
    """The session key of a run's nodes. It owns the servers that they start."""

    run: str
    root: str
    """The outermost of the runs that started one another."""
