"""A live board of which of your development services are up."""

import asyncio
import json
import time
from collections import defaultdict, deque
from typing import Annotated

from pydantic import Field, StringConstraints

from keelson_mcp import Action, Actions, Board, Card, Cards, Chart, Needs, Rib, RibContext, Stat, Stats, Text

BOARD = "rib:watch:board"
SAMPLES = 30
Name = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=80)]

rib = Rib("watch", title="Watch", sandbox=Needs(network=True))
services = rib.block("services", title="Services")
rib.surface("watch", BOARD, title="Watch")
history: dict[str, deque[float | None]] = defaultdict(lambda: deque([None] * SAMPLES, maxlen=SAMPLES))


def load(ctx: RibContext) -> dict[str, int]:
    path = ctx.data / "services.json"
    return json.loads(path.read_text()) if path.exists() else {}


async def save(ctx: RibContext, ports: dict[str, int]) -> None:
    (ctx.data / "services.json").write_text(json.dumps(ports))
    await ctx.recompose(BOARD)


async def connect_ms(port: int) -> float | None:
    began = time.perf_counter()
    try:
        _, writer = await asyncio.wait_for(asyncio.open_connection("localhost", port), 1)
    except OSError:
        return None
    writer.close()
    return round((time.perf_counter() - began) * 1000, 1)


@services.read
async def read(ctx: RibContext) -> dict[str, bool]:
    """Say which of the watched local services accept connections."""
    return {name: await connect_ms(port) is not None for name, port in load(ctx).items()}


@services.action(title="Watch a service", consequence="Connects to this local port while the board is open.")
async def add(ctx: RibContext, name: Name, port: Annotated[int, Field(ge=1, le=65535)]) -> None:
    await save(ctx, load(ctx) | {name: port})


@services.action(title="Stop watching", consequence="Takes the service off the board.")
async def forget(ctx: RibContext, name: str) -> None:
    await save(ctx, {other: port for other, port in load(ctx).items() if other != name})


@rib.snapshot(BOARD, every=2)
async def board(ctx: RibContext) -> Board:
    ports = load(ctx)
    times = dict(zip(ports, await asyncio.gather(*map(connect_ms, ports.values())), strict=True))
    cards = []
    for name, took in times.items():
        history[name].append(took)
        badge = Text(text="down", tone="error") if took is None else Text(text="up", tone="ok")
        drop = Action(name="services/forget", arguments={"name": name})
        cards.append(Card(title=name, badge=badge, fields={"Port": str(ports[name])}, actions=[drop]))
    down = list(times.values()).count(None)
    stats = [
        Stat(label="Watched", value=len(ports)),
        Stat(label="Down", value=down, tone="error" if down else "ok"),
    ]
    series = {name: list(history[name]) for name in list(ports)[:6]}
    return Board(
        sections=[
            Stats(items=stats),
            Cards(items=cards, empty="Nothing is watched yet."),
            Chart(
                title="Time to connect, in ms",
                labels=[str(n + 1 - SAMPLES) for n in range(SAMPLES)],
                series=series,
            ),
            Actions(items=[Action(name="services/add")]),
        ]
    )
