"""What a server's catalog depends on: the project, the entry, and the kind of client that asks."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from keelson_mcp.contract.caller import Caller
from keelson_mcp.protocol import versions


@dataclass(frozen=True)
class Variant:
    """What the host tells a server of a client, and for which the server may list different things."""

    stateless: bool = False

    @classmethod
    def of(cls, caller: Caller) -> "Variant":
        return cls(caller.channel.stateless)

    @property
    def name(self) -> str:
        """How it is stored."""
        return versions.STATELESS if self.stateless else versions.HANDSHAKE


class CatalogKey(NamedTuple):
    project: str = ""
    fingerprint: str = ""
    """Of the server's entry in that project."""
    variant: Variant = Variant()

    @property
    def entry(self) -> tuple[str, str]:
        """What all the variants have in common."""
        return self.project, self.fingerprint

    @property
    def pin_scope(self) -> str:
        """Where its accepted definitions are stored, so that one variant's do not replace another's."""
        return self.project if self.variant == Variant() else f"{self.project}#{self.variant.name}"

    def in_version(self, *, stateless: bool) -> "CatalogKey":
        return self._replace(variant=replace(self.variant, stateless=stateless))

    def in_other_version(self) -> "CatalogKey":
        return self.in_version(stateless=not self.variant.stateless)
