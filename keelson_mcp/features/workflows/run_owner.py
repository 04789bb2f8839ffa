"""How a call is known to come from inside a run. It is apart, so that asking does not load the engine."""

from dataclasses import dataclass


@dataclass(frozen=True, eq=False)
class RunOwner:
    """Owns the servers that a run's nodes start, and tells whose node a caller is."""

    run: str
    root: str
    """The outermost of the runs that started one another."""
