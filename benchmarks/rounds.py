"""Taking turns, so that every contender meets the same load, and printing the outcome as Markdown."""

import argparse
import os
import platform
import re
import statistics
import time
from collections.abc import Callable, Iterable
from pathlib import Path

Figures = dict[str, float]
"""By label, which ends in the unit. Lower is better."""
Rounds = list[Figures]


def rounds_asked(description: str | None, default: int) -> int:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rounds", type=int, default=default, help=f"default: {default}")
    if (count := parser.parse_args().rounds) < 1:
        parser.error("--rounds must be 1 or more")
    return count


def interleave(count: int, *contenders: Callable[[], Figures]) -> list[Rounds]:
    """Each contender's rounds. Who goes first changes from round to round."""
    load = os.getloadavg()[0]
    results: list[Rounds] = [[] for _ in contenders]
    for round in range(count):
        for turn in range(round, round + len(contenders)):
            index = turn % len(contenders)
            results[index].append(contenders[index]())
    print(f"{machine()}. Rounds: {count}. Load average before them: {load:.1f}.\n")
    return results


def milliseconds(act: Callable[..., object], *arguments: object) -> float:
    began = time.perf_counter()
    act(*arguments)
    return (time.perf_counter() - began) * 1e3


def median(rounds: Rounds, label: str) -> str:
    return number(statistics.median(figures[label] for figures in rounds))


def ratios(ours: Rounds, theirs: Rounds, label: str) -> list[float]:
    """How many times better ours was, round by round."""
    return [peer[label] / own[label] for own, peer in zip(ours, theirs, strict=True)]


def spread(ratios: list[float]) -> str:
    middle, low, high = (number(pick(ratios), 2) for pick in (statistics.median, min, max))
    return f"{middle}x ({low} to {high})" if len(ratios) > 1 else f"{middle}x"


def table(head: list[str], rows: Iterable[list[str]]) -> None:
    print("|", " | ".join(head), "|")
    print("|" + "---|" * len(head))
    for row in rows:
        print("|", " | ".join(row), "|")


def number(value: float, digits: int = 3) -> str:
    return f"{value:,.0f}" if value >= 10 ** (digits - 1) else f"{value:#.{digits}g}".rstrip(".")


def machine() -> str:
    model = re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    cores = f"{len(os.sched_getaffinity(0))} cores of {model[1] if model else platform.machine()}"
    kernel = ".".join(platform.release().split(".")[:2])
    return f"{cores}, Linux {kernel}, Python {platform.python_version()}"
