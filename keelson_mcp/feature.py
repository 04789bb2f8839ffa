"""The interface between the host and a feature, and how features find each other.

A feature is a package in `features/` whose `feature.py` has

    async def setup(core: Core, admin: Rib, stack: AsyncExitStack) -> Feature | None

`setup` declares the feature's operator commands and pages on `admin`, adds its tools to the core, and pushes
its clean-up on `stack`. It runs at every boot, so anything slow to import belongs behind a `Lazy`.
"""

from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Literal, TypeVar

from keelson_mcp.contract.caller import Caller
from keelson_mcp.contract.json import Json
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.contract.rib import Options
from keelson_mcp.contract.tool import MAX_MESSAGE_BYTES

if TYPE_CHECKING:
    from keelson_mcp.contract.views import Card

OPERATOR: Options = {"operator_only": True, "max_output": MAX_MESSAGE_BYTES, "timeout": 3600}
"""Options for a page or an operator command. The timeout is long, because its work has its own limits."""


@dataclass(frozen=True, slots=True)
class Finding:
    """One line of `keelson-mcp doctor`."""

    status: Literal["ok", "note", "problem"]
    """A note is worth knowing, but nothing is broken."""
    message: str
    fix: str = ""

    @classmethod
    def of(
        cls, refusal: Refusal, fix: str = "Correct that, and run `keelson-mcp doctor` again."
    ) -> "Finding":
        """A refusal is a problem, unless it only says that `doctor` was run outside a project."""
        return cls(
            "note" if refusal.code == "no_project" else "problem", refusal.message, refusal.remedy or fix
        )

    def row(self, check: str) -> Json:
        return {"check": check} | asdict(self)


Check = Callable[[Caller], AsyncIterator[Finding]]
"""Yields its findings. A `Refusal` that it raises is reported as a problem, with the remedy as the fix."""


class Feature:
    """What `setup` returns, if the host or another feature has anything to ask of it."""

    @property
    def busy(self) -> bool:
        """Whether it has background work. A busy host does not exit when idle."""
        return False

    @property
    def has_future_work(self) -> bool:
        """Whether it will start work by itself. Such a host is never idle, and restarts after an upgrade."""
        return False

    def works_for(self, caller: Caller) -> bool:
        """Whether it has background work that uses this caller's server processes."""
        return False

    def status(self, caller: Caller) -> Json:
        """Its keys in the report of `keelson-mcp status`."""
        return {}

    def checks(self, caller: Caller) -> Mapping[str, Check]:
        """Its checks for `keelson-mcp doctor`, by name."""
        return {}

    def waiting(self, caller: Caller) -> Mapping[str, Sequence["Card"]]:
        """Its cards for the Approvals page, by heading: what waits for the operator's answer."""
        return {}

    def instructions(self, caller: Caller) -> str:
        """Its paragraph of the instructions that an MCP client gets in the handshake."""
        return ""

    def may_cache_instructions(self, caller: Caller) -> bool:
        """Whether that paragraph also suits a client of another name and, with no project, of any project."""
        return True

    async def warm(self, caller: Caller, only: str | None) -> None:
        """Prepare for the first calls of an MCP client that has connected, to one source if `only` is set."""

    def registrations(self) -> Iterable[tuple[str, str | None]]:
        """The agent and profile of each client that will run `stdio`. The startup cache is kept for them."""
        return ()

    def expects_stateless_client(self, env: Mapping[str, str]) -> bool:
        """Whether a stateless client may come that cannot wait for servers to be listed in its version."""
        return False

    def env_changed(self) -> None:
        """Called when `keelson-mcp start` has updated `Core.env` in the running host."""

    async def stop(self) -> None:
        """Stop any background work that calls tools. All features stop before any is cleaned up."""


F = TypeVar("F", bound=Feature)


class Features:
    """The features of one host, in the order of their set-up. Look one up when it is used, not in `setup`."""

    def __init__(self) -> None:
        self._by_type: dict[type[Feature], Feature] = {}

    def add(self, feature: Feature) -> None:
        self._by_type[type(feature)] = feature

    def __iter__(self) -> Iterator[Feature]:
        return iter(self._by_type.values())

    def get(self, kind: type[F]) -> F | None:
        feature = self._by_type.get(kind)
        return feature if isinstance(feature, kind) else None

    def __getitem__(self, kind: type[F]) -> F:
        if (feature := self.get(kind)) is None:
            name = kind.__name__.removesuffix("Feature").lower()
            raise Refusal("feature_missing", f"This host was built without the feature {name!r}.")
        return feature
