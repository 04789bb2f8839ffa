"""`usage`: report what models and tools have cost."""

from typing import Annotated, Literal

import typer

from keelson_mcp.cli.host_client import request
from keelson_mcp.cli.output import emit, say, table
from keelson_mcp.contract.json import Json
from keelson_mcp.system.plural import count


def usage(
    window: Annotated[Literal["24h", "7d", "30d"], typer.Option(help="How far back to look.")] = "7d",
    by: Annotated[
        Literal["provider", "model", "workflow", "project", "source"],
        typer.Option(help="How to group the tokens."),
    ] = "provider",
) -> None:
    """Show token use and tool call statistics.

    It reports the tokens spent, each tool's calls and latency, and how much context each tool list uses.
    """
    report = request("usage_report", window=window, by=by)

    def render() -> None:
        say(f"Tokens in the last {window}: {report['tokens']['total']:,}", bold=True)
        spent = ["turns", "input", "output", "cache_read", "cache_write", "total"]
        _table(by, "name", spent, report["by"][by])
        if unreported := report["tokens"]["unreported"]:
            say(f"{count(unreported, 'request')} had no count of tokens, as when a turn is stopped.")
        calls, tools = report["calls"], report["tools"]
        top = f" (the top {len(tools)} of {calls['tools']:,} tools)" if calls["tools"] > len(tools) else ""
        say(f"\nTool calls in the last {window}: {calls['calls']:,}{top}", bold=True)
        _table("tool", "name", ["calls", "errors", "denied", "median_ms", "p95_ms"], tools)
        say("\nWhat each tool list costs in context", bold=True)
        _table("server", "id", ["tools", "bytes", "estimated_tokens"], report["context"])
        if any(cost["bytes"] is None for cost in report["context"]):
            say("A server with no figures is off, or not yet listed here: `keelson-mcp tools` lists them.")

    emit(report, render)


def _table(heading: str, name: str, figures: list[str], rows: list[Json]) -> None:
    if rows:
        cells = [[row[name], *(row[key] and f"{row[key]:,}" for key in figures)] for row in rows]
        table([heading, *(figure.replace("_", " ") for figure in figures)], cells)
