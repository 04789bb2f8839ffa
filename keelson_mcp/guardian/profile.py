"""Decides which paths a child gets. Pure: every path arrives with its links already followed."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from keelson_mcp.contract.refusal import Refusal


@dataclass(frozen=True, slots=True)
class Grant:
    named: str
    path: str
    """The real path of `named`."""
    access: Literal["list", "read", "write"]
    source: Literal["system", "runtime", "entry", "credential", "host"]
    links: tuple[str, ...] = ()
    """The symbolic links that led from `named` to `path`."""
    to_be_made: bool = False
    """The path does not exist yet, so only the listener can allow access to it."""
    is_file: bool = False


@dataclass(frozen=True, slots=True)
class Protected:
    """A path that no grant may contain or lie in."""

    path: str
    what: str
    readable: bool = False
    """It holds no secret, but what is written there runs outside the sandbox."""
    exempt: tuple[str, ...] = ()
    """Folders within it that may be granted."""
    ours: bool = False
    """The host may grant parts of it."""
    credential: Literal["service", "personal"] | None = None
    """The operator may grant a service's credentials, and one file of personal ones to read."""


@dataclass(frozen=True, slots=True)
class Profile:
    """A child's sandbox. `grants` is minimal: none lies beneath another with the same or more access."""

    grants: tuple[Grant, ...]
    private_home: str
    network: bool | tuple[str, ...]
    unix_sockets: bool = False
    by_port: bool = False
    """It may create TCP sockets, and Landlock limits them to some ports, or to none."""
    rules: tuple[Grant, ...] = ()
    """The part of the grants that Landlock allows. The listener allows the rest, except guarded files."""

    def can_read(self, path: str) -> bool:
        return any(grant.access != "list" and within(path, grant.path) for grant in self.grants)

    @property
    def hosts(self) -> tuple[str, ...]:
        return self.network if isinstance(self.network, tuple) else ()


_STRENGTH = {"list": 0, "read": 1, "write": 2}


def within(path: str, folder: str) -> bool:
    return path.startswith(folder) and (folder == "/" or path[len(folder) : len(folder) + 1] in ("", "/"))


def decide(
    grants: Sequence[Grant],
    protected: Sequence[Protected],
    private_home: str,
    network: bool | tuple[str, ...],
    outside_project: Collection[str] = (),
) -> Profile:
    """Raise `Refusal` if a grant is dangerous."""
    grants = [Grant(private_home, private_home, "write", "host"), *grants]
    kept: list[Grant] = []
    for grant in sorted(grants, key=lambda grant: (-_STRENGTH[grant.access], len(grant.path))):
        if not any(within(grant.path, wider.path) for wider in kept):
            kept.append(grant)
    # Others may write to a granted folder even if this child may not: a repository can ship a link.
    shared = [grant.path for grant in grants if grant.source == "entry" or grant.path == private_home]
    for grant in kept:
        _check_links(grant, shared)
        if place := exposed(grant, protected):
            raise _dangerous(grant, place, grant.named in outside_project)
    return Profile(tuple(kept), private_home, network)


def exposed(grant: Grant, protected: Iterable[Protected]) -> Protected | None:
    for place in protected:
        if place.readable and grant.access != "write":
            continue
        if grant.source == "credential" and within(grant.path, place.path) and _may_be_named(grant, place):
            continue
        if within(place.path, grant.path):
            return place
        if within(grant.path, place.path):
            chosen = place.ours and grant.source == "host"
            if not chosen and not any(within(grant.path, folder) for folder in place.exempt):
                return place
    return None


def _may_be_named(grant: Grant, place: Protected) -> bool:
    if place.credential == "personal":
        return grant.access == "read" and grant.is_file
    return place.credential == "service"


def _check_links(grant: Grant, shared: Sequence[str]) -> None:
    for link in grant.links:
        for folder in shared:
            if within(link, folder) and not within(grant.path, folder):
                raise Refusal(
                    "dangerous_grant",
                    f"The grant of {grant.named} leads out of {folder} to {grant.path}, through the link "
                    f"{link}, which anything that writes there could have planted.",
                    f"If you mean it, grant {grant.path} by that name.",
                )


def _dangerous(grant: Grant, place: Protected, outside_project: bool) -> Refusal:
    name = grant.path if grant.named == grant.path else f"{grant.named} (really {grant.path})"
    harm = f"would expose {place.what} ({place.path})"
    if grant.source in ("entry", "credential"):
        message = f"Granting {grant.access} on {name} {harm}."
        if outside_project:
            remedy = "That grant is of ${project}. Run this from a project folder, or start the agent in one."
            return Refusal("no_project", message, remedy)
        remedy = "Grant a narrower folder, or set `sandbox = false` to run it unconfined."
        if place.credential == "service" and within(grant.path, place.path):
            remedy = "If a server is for those credentials, name them to `keelson-mcp grant`, and not here."
        return Refusal("dangerous_grant", message, remedy)
    return Refusal(
        "dangerous_grant",
        f"The command needs {name}, but granting that {harm}.",
        "Move one out of the other, or set `sandbox = false` to run it unconfined.",
    )
