"""After `import` or `add`, offers to grant what each server was denied at startup, and tries it again."""

import sys
from collections.abc import Iterator

from keelson_mcp.cli.host_client import request
from keelson_mcp.cli.output import as_json, note, say
from keelson_mcp.cli.terminal import agrees
from keelson_mcp.contract.json import Json
from keelson_mcp.contract.refusal import Refusal

MAX_ROUNDS = 5
"""A server that stops at its first denial reveals the next one only after that is granted."""
_PATH_NOTES = {
    "project": ", which is each project that it is used in",
    "own": ", which seems to be its own folder",
}


def grant_and_retry(tried: dict[str, Json], *, yes: bool) -> dict[str, Json]:
    """Grant and retry until nothing new is denied. Return each server's last outcome, with its `granted`."""
    outcomes: dict[str, Json] = {id: outcome | {"granted": []} for id, outcome in tried.items()}
    offered: dict[str, set[tuple[str, str]]] = {id: set() for id in tried}
    for _ in range(MAX_ROUNDS):
        widened = [id for id in tried if _offer_grants(id, outcomes[id], offered[id], yes)]
        if not widened:
            break
        tried = request("try_servers", ids=widened)
        outcomes |= {id: outcome | {"granted": outcomes[id]["granted"]} for id, outcome in tried.items()}
    return outcomes


def _offer_grants(id: str, outcome: Json, offered: set[tuple[str, str]], yes: bool) -> bool:
    show, before = note if as_json.get() else say, len(outcome["granted"])
    for proposal in outcome["proposed"]:
        access, path = proposal["access"], proposal["path"]
        if (access, path) in offered:
            continue
        offered.add((access, path))
        reason = f"As it started, {id} was denied {proposal['what']}."
        wanted = f"{access} {path}{_PATH_NOTES.get(proposal['kind'], '')}"
        if not (yes or (sys.stdin.isatty() and agrees(f"{reason} Let it {wanted}?"))):
            continue
        paths = {"read": [], "write": [], access: [path]}
        try:
            request("grant", id=id, network=[], to_be_made=access == "write", **paths)
        except Refusal as refusal:
            show(f"{reason} {refusal.message}")
        else:
            outcome["granted"].append(proposal)
            show(f"{reason} It may now {wanted}." if yes else f"{id} may now {access} {path}.")
    return len(outcome["granted"]) > before


def still_denied(outcome: Json) -> Iterator[str]:
    for denial in outcome.get("denied", ()):
        how = "Those are credentials. If it is for them" if denial["kind"] == "credential" else "To allow it"
        fix = f" {how}: {denial['grant']}" if denial["grant"] else " No grant can allow it."
        yield f"Its sandbox still denies {denial['what']}.{fix}"
