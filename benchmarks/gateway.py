"""What an agent feels, beside two other proxies and a direct connection, with ten small echo servers.

    scripts/bench gateway

Calls come after pauses, as an agent's do. Every contender has its default settings.
"""

import contextlib
import json
import os
import statistics
import time
from collections.abc import Callable
from typing import Any

from benchmarks import rounds
from benchmarks.contenders import (
    Agent,
    Scratch,
    Servers,
    directly,
    echoes,
    scratch,
    through_fastmcp,
    through_host,
    through_rust_proxy,
)
from benchmarks.rounds import Figures, milliseconds, number

Start = Callable[[Scratch], Agent]
Use = tuple[str, str, dict[str, Any]]
"""A server, one of its tools, and the arguments."""

AGENTS, CALLS, PAUSE_SECONDS = 5, 100, 0.03
OURS = "keelson-mcp"
CONTENDERS: dict[str, Start] = {
    OURS: through_host,
    "Rust proxy": through_rust_proxy,
    "FastMCP": through_fastmcp,
    "Direct": directly,
}
FIRST = "A session's first two calls, ms"
CALL = "A call after a pause, ms"
START = "Start, ms"
MEMORY = f"Memory, {AGENTS} agents, MB"
LIST = "The whole tool list, kB"


def call_after_a_pause(contenders: dict[str, Start], servers: Servers, use: Use) -> dict[str, float]:
    """By contender. They take turns call by call, so that all meet the same noise."""
    only = {use[0]: servers[use[0]]}
    with contextlib.ExitStack() as stack:
        agents = {name: start(stack.enter_context(scratch(only))) for name, start in contenders.items()}
        times: dict[str, list[float]] = {name: [] for name in agents}
        for _ in range(CALLS):
            for name, agent in agents.items():
                time.sleep(PAUSE_SECONDS)
                times[name].append(milliseconds(agent.call, *use))
    return {name: statistics.median(taken) for name, taken in times.items()}


def working_day(start: Start, servers: Servers, used: list[Use], think_seconds: float) -> Figures:
    """Agents open in turn in one project, and stay. Each thinks, then makes the same calls."""
    with scratch(servers) as place:
        if start is through_host:  # Only the host remembers an earlier day.
            yesterday = start(place)
            for use in used:
                yesterday.call(*use)
            place.stop()
        agents: list[Agent] = []
        starts, firsts = [], []
        for _ in range(AGENTS):
            starts.append(milliseconds(lambda: agents.append(start(place))))
            time.sleep(think_seconds)
            firsts.append(sum(milliseconds(agents[-1].call, *use) for use in used))
        return {
            FIRST: statistics.median(firsts),
            START: statistics.median(starts),
            MEMORY: place.memory_mb(),
            LIST: kilobytes(agents[-1]),
        }


def kilobytes(agent: Agent) -> float:
    return len(json.dumps(agent.tools)) / 1000


def compare(contenders: dict[str, Start], servers: Servers, used: list[Use], think_seconds: float) -> None:
    """Print the table. The call after a pause is the first of `used`."""
    load = os.getloadavg()[0]
    calls = call_after_a_pause(contenders, servers, used[0])
    figures = {
        name: working_day(start, servers, used, think_seconds) | {CALL: calls[name]}
        for name, start in contenders.items()
    }
    ours = figures.pop(OURS)
    with scratch({}) as place:
        built_in = kilobytes(through_host(place))

    def row(label: str) -> list[str]:
        peers = (
            f"{number(peer[label])} ({number(ours[label] / peer[label], 2)})" for peer in figures.values()
        )
        return [label, number(ours[label]), *peers]

    print(f"{rounds.machine()}. Load average before: {load:.1f}. In brackets: ours divided by theirs.\n")
    rows = [row(label) for label in (FIRST, CALL, START, MEMORY, LIST)]
    rounds.table(
        ["Figure", *contenders], [*rows, ["Built-in tools, kB", number(built_in), *[""] * len(figures)]]
    )


if __name__ == "__main__":
    compare(CONTENDERS, echoes(10), [(id, "echo", {"text": "hi"}) for id in ("s0", "s1")], think_seconds=1)
