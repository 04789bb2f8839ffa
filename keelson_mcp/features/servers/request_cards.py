"""What sandboxes have denied, as cards with their answers. The Servers and Approvals pages both show them."""

import shlex
from collections.abc import Iterator, Sequence

from keelson_mcp.contract.json import Json
from keelson_mcp.contract.views import Action, Card, Cell, Text
from keelson_mcp.settings.variables import literal
from keelson_mcp.view_parts import code


def request_cards(servers: Sequence[Json]) -> list[Card]:
    """`servers` are as `status` describes them."""
    return [_request(server, denial) for server in servers for denial in server["denied"]]


def _request(server: Json, denial: Json) -> Card:
    is_of_project = server["key"] != server["id"]  # The host does not edit a project's config.
    remedy: Cell = code(denial["grant"]) or "No grant can."
    if is_of_project and denial["options"]:
        where = "the project's .keelson/config.toml, then run keelson-mcp trust"
        remedy = f"Widen its sandbox ({shlex.join(denial['options'])}) in {where}."
    fields = {"Denied": code(denial["what"]), "Project": code(denial["project"]), "To allow it": remedy}
    fields["Take care"] = denial["warning"]
    return Card(
        title=server["key"],
        badge=Text(text="credentials" if denial["kind"] == "credential" else "denied", tone="warn"),
        fields={name: value for name, value in fields.items() if value},
        actions=[] if is_of_project else list(_answers(server, denial)),
    )


def _answers(server: Json, denial: Json) -> Iterator[Action]:
    def answer(name: str, options: Sequence[str], **more: str) -> Action:
        arguments = {"server": server["key"], "options": shlex.join(options), **more}
        return Action(name=f"sandbox/{name}", arguments=arguments)

    kind, options = denial["kind"], denial["options"]
    if kind == "project":
        yield answer("allow_here", options[:2], project=denial["project"])
    if denial["grant"]:
        yield answer("allow_credentials" if kind == "credential" else "allow", options[:2])
    # By its path, as in a client's form: `${project}` would silence every project.
    refused = [options[0] if options else "--read", literal(denial["path"])]
    yield answer("decline", options if kind == "network" else refused)
