"""Times calls and starts over stdio, and weighs five clients, against FastMCP's proxy.

    scripts/bench gateway [--rounds 5]

Start and memory use ten child servers. Calls use one, which is the peer's best case.
"""

import statistics
import time
from collections import deque
from collections.abc import Callable
from functools import partial

from benchmarks import rounds
from benchmarks.contenders import Scratch, echoes, fastmcp, scratch
from benchmarks.rounds import Figures, milliseconds
from tests.support.wire import Wire, text_of

CALLS, IN_FLIGHT, CLIENTS, SERVERS = 600, 32, 5, 10
PAUSES, PAUSE_SECONDS = 100, 0.03
CALL = "One call, ms"
ALONE = "One call after a pause, ms"
PIPELINED = f"A call with {IN_FLIGHT} in flight, ms"
WARM = "Start, host running, ms"
COLD = "Start, nothing running, ms"
MEMORY = f"Memory, {CLIENTS} clients, MB"
TARGETS = {CALL: (5, 10), PIPELINED: (5, 12), WARM: (25, 60), COLD: (5, 20), MEMORY: (2, 4)}
"""How many times better than the peer: what is needed, and the aim."""


def echo(wire: Wire, name: str, text: str) -> None:
    assert wire.call(name, text=text) == text


def after_a_pause(wire: Wire, name: str) -> float:
    time.sleep(PAUSE_SECONDS)
    return milliseconds(echo, wire, name, "alone")


def pipeline(wire: Wire, name: str) -> None:
    waiting: deque[int] = deque()
    for n in range(CALLS + IN_FLIGHT):
        if n >= IN_FLIGHT:
            assert text_of(wire.reply(waiting.popleft())["result"]) == str(n - IN_FLIGHT)
        if n < CALLS:
            waiting.append(wire.send("tools/call", {"name": name, "arguments": {"text": str(n)}}))


def measure(connect: Callable[[Scratch], Wire]) -> Figures:
    with scratch(echoes(1)) as place:
        wire = connect(place)
        name = wire.find("[s0/echo]")
        echo(wire, name, "warm up")
        figures = {CALL: statistics.median(milliseconds(echo, wire, name, str(n)) for n in range(CALLS))}
        figures[PIPELINED] = milliseconds(pipeline, wire, name) / CALLS
        figures[ALONE] = statistics.median(after_a_pause(wire, name) for _ in range(PAUSES))

    with scratch(echoes(SERVERS)) as place:

        def start() -> None:
            connect(place).find(f"[s{SERVERS - 1}/echo]")

        start()
        place.stop()
        figures[COLD] = milliseconds(start)
        echo(place.wires[0], place.wires[0].find("[s0/echo]"), "now it is up")
        figures[WARM] = statistics.median(milliseconds(start) for _ in range(CLIENTS - 1))
        for wire in place.wires:
            for tag in ("s0", "s1"):
                echo(wire, wire.find(f"[{tag}/echo]"), "hi")
        figures[MEMORY] = place.memory_mb()
    return figures


def proxy(place: Scratch) -> Wire:
    return place.launch(fastmcp(place.servers)).initialize()


def main() -> None:
    count = rounds.rounds_asked(__doc__, 5)
    ours, peer = rounds.interleave(count, partial(measure, Scratch.connect), partial(measure, proxy))
    rows = []
    for label in (*TARGETS, ALONE):
        ratios = rounds.ratios(ours, peer, label)
        medians = rounds.median(ours, label), rounds.median(peer, label)
        verdicts = [rounds.against(ratios, target) for target in TARGETS.get(label, ())] or ["", ""]
        rows.append([label, *medians, rounds.spread(ratios), *verdicts])
    rounds.table(["Figure", "keelson-mcp", "FastMCP", "Times better", "Needed", "Aim"], rows)


if __name__ == "__main__":
    main()
