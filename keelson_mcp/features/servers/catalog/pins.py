"""For `pin = true`: stores the definitions that the operator has accepted, and withholds all others."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

import apsw
import simplejson

from keelson_mcp.contract.json import Json, decode, encode
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.contract.tool import Call, Listing, Spec, Tool

Definitions = dict[str, Json]
"""By the server's own names."""


def canonical(definition: Json) -> str:
    """Equal for equal definitions, and laid out to be compared by line."""
    return simplejson.dumps(definition, sort_keys=True, indent=2, ensure_ascii=False, ignore_nan=True)


class Pins:
    """Pins are stored by project, as a definition may name its project. Each is valid in every project."""

    def __init__(self, database: apsw.Connection) -> None:
        self._database = database
        self._known: dict[str, dict[str, Definitions]] = {}

    def apply(self, key: str, project: str, seen: Iterable[Json], listing: Listing) -> Listing:
        """Withhold the tools that are not accepted. A server's first definitions are accepted as `seen`."""
        if not self._projects(key):
            self.accept(key, project, seen)
        listed, held = dict[str, Tool](), dict[str, Tool]()
        for name, tool in listing.tools.items():
            (listed if self._allows(key, tool.spec.definition) else held)[name] = tool
        return replace(listing, tools=_PinnedTools(key, listed, held))

    def require(self, key: str, name: str, seen: Iterable[Json]) -> None:
        """Refuse a call unless the tool, as the running server has just defined it, is accepted."""
        if any(found["name"] == name and not self._allows(key, found) for found in seen):
            raise _refusal(key, name)

    def accepted(self, key: str, project: str) -> Definitions:
        """What to compare with: the project's own, else the latest."""
        projects = self._projects(key)
        return {
            name: d for pins in (*projects.values(), projects.get(project, {})) for name, d in pins.items()
        }

    def accept(self, key: str, project: str, definitions: Iterable[Json]) -> None:
        pins = self._projects(key).get(project, {}) | {found["name"]: found for found in definitions}
        self._database.execute(
            "INSERT OR REPLACE INTO pins VALUES (?, ?, ?)", (key, encode(project), encode(pins))
        )
        del self._known[key]

    def _allows(self, key: str, definition: Json) -> bool:
        pinned = (pins.get(definition["name"]) for pins in self._projects(key).values())
        return any(pin is not None and canonical(pin) == canonical(definition) for pin in pinned)

    def _projects(self, key: str) -> dict[str, Definitions]:
        if key not in self._known:
            rows = self._database.execute(
                "SELECT project, body FROM pins WHERE server = ? ORDER BY rowid", (key,)
            )
            self._known[key] = {decode(project): decode(body) for project, body in rows}
        return self._known[key]


def withheld(listing: Listing) -> Definitions:
    return _definitions(listing.tools.held) if isinstance(listing.tools, _PinnedTools) else {}


def defined(listing: Listing) -> Definitions:
    """Listed or withheld."""
    return _definitions(listing.tools) | withheld(listing)


def _definitions(tools: Mapping[str, Tool]) -> Definitions:
    return {tool.spec.definition["name"]: tool.spec.definition for tool in tools.values()}


def _refusal(key: str, name: str) -> Refusal:
    return Refusal(
        "tool_withheld",
        f"The tool {name[:200]!r} is withheld: {key} is pinned, and its definition is new or changed.",
        f"The operator can see the change with `keelson-mcp update {key} --diff`, "
        f"and allow it with `keelson-mcp update {key} --accept`.",
    )


@dataclass(frozen=True, eq=False)
class _Withheld:
    key: str
    spec: Spec

    async def run(self, call: Call) -> Json:
        raise _refusal(self.key, self.spec.definition["name"])


@dataclass(frozen=True, eq=False)
class _PinnedTools(Mapping[str, Tool]):
    """It lists what is accepted. A withheld name can still be looked up, so that its call can say why."""

    key: str
    listed: Mapping[str, Tool]
    held: Mapping[str, Tool]

    def __iter__(self) -> Iterator[str]:
        return iter(self.listed)

    def __len__(self) -> int:
        return len(self.listed)

    def __getitem__(self, name: str) -> Tool:
        if name not in self.held:
            return self.listed[name]
        spec = self.held[name].spec
        # Without its definition, none of whose text may reach the model.
        return _Withheld(self.key, replace(spec, definition={"name": spec.definition["name"]}))
