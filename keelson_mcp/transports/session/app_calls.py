"""The tools that a client's MCP Apps may call, and which server each of their requests is for.

An app knows only its own server's names, and its client passes them on unchanged. So in the combined view
such a name is listed too, marked for apps only. A connected agent gets no such names: its own deny rules and
hooks know only the namespaced ones, and nothing tells an app's call from a model's.
"""

import asyncio
from collections.abc import Collection

from keelson_mcp.contract.caller import Caller
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.contract.tool import Spec
from keelson_mcp.protocol import apps
from keelson_mcp.settings.base import AGENTS
from keelson_mcp.tools.names import owner
from keelson_mcp.tools.registry import Registry


class AppCalls:
    def __init__(self, registry: Registry, caller: Caller, only: str | None) -> None:
        self._registry, self._caller, self._only = registry, caller, only
        self._opened: set[str] = set()
        """The servers whose apps this client may be showing."""
        self._takes_own_names = only is not None or caller.agent not in AGENTS

    def _specs(self) -> dict[str, list[Spec]]:
        """By id, the tools of each server that has an app."""
        registry, caller = self._registry, self._caller
        return {
            id: [t.spec for t in listing.tools.values() if registry.lists(t.spec, caller, to_app=True)]
            for id, listing in registry.listings(caller, self._only).items()
            if any(apps.has_page(t.spec.definition) or t.spec.app_only for t in listing.tools.values())
        }

    def listed(self) -> list[tuple[Spec, str | None]]:
        """What a client with apps is listed besides a model's tools, each with its alias if it is one."""
        specs = [spec for specs in self._specs().values() for spec in specs]
        found: list[tuple[Spec, str | None]] = [(spec, None) for spec in specs if spec.app_only]
        aliased = {
            spec.definition["name"]: spec
            for spec in (specs if self._takes_own_names and not self._only else ())
            if apps.is_visible(spec.definition, "app") and not owner(spec.definition["name"])
        }
        return found + [(spec, name) for name, spec in aliased.items()]

    def opened(self, id: str) -> None:
        self._opened.add(id)

    def narrow(self, ids: Collection[str]) -> list[str]:
        """Of the servers that have a name or a URI, those whose apps may have asked for it."""
        return [id for id in ids if id in self._opened] or list(ids)

    def servers(self) -> list[str]:
        return list(self._specs())

    async def resolve(self, name: str) -> str | None:
        """The registry's name for the tool that an app means. None if it is resolved as a model's call is."""
        registry, caller = self._registry, self._caller
        if self._only is None and (id := owner(name)):
            if (server := registry.scoped(caller).get(id)) is None:
                return None
            if name not in server.listing(caller).tools and (loading := server.prefetch(caller)):
                await asyncio.wait([loading])
            tool = server.listing(caller).tools.get(name)
            if tool and apps.has_page(tool.spec.definition):
                self.opened(id)
            return name if tool and tool.spec.app_only else None
        if self._only is None:
            await registry.prefetch(caller)
        else:
            await registry.source(self._only, caller).load(caller)
        named = {id: s for id, specs in self._specs().items() for s in specs if s.definition["name"] == name}
        match self.narrow(named):
            case []:
                return None
            case [id, *_] if not self._takes_own_names:
                raise Refusal(
                    "unknown_tool",
                    f"Unknown tool {name!r}. The rules and hooks of {caller.agent} would miss that name.",
                    f"For its app, connect {id} by itself, with `keelson-mcp stdio --only {id}`.",
                )
            case [id]:
                spec = named[id]  # At a single server's endpoint, a model uses its own names too.
                is_for_app = spec.app_only if self._only else apps.is_visible(spec.definition, "app")
                return spec.name if is_for_app else None
            case ids:
                raise Refusal(
                    "ambiguous_tool",
                    f"The apps of {' and '.join(ids)} each have a tool {name}, and no call names its app.",
                    f"Connect one of them by itself, with `keelson-mcp stdio --only {ids[0]}`.",
                )
