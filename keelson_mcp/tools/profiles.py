"""Decides what is inside a caller's profile. The registry hides everything else from that caller."""

from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.contract.tool import Spec
from keelson_mcp.settings.loader import Settings
from keelson_mcp.settings.profiles import Profile
from keelson_mcp.tools.names import matches, owner

_EMPTY = Profile(servers=[], builtins=[])


class Profiles:
    """A name of None means no profile, which narrows nothing."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    def require(self, name: str | None) -> None:
        """Raise `Refusal` unless the config has this profile."""
        known, error = self._settings.config.profiles, self._settings.error
        if name is not None and name not in known:
            remedy = f"Add [profiles.{name[:40]}] to config.toml"
            remedy += f", or use one of: {', '.join(known)}." if known else "."
            if error:
                remedy = f"The last edit of the config is not in force: {error}"
            raise Refusal("unknown_profile", f"There is no profile {name[:100]!r}.", remedy)

    def includes(self, name: str | None, id: str) -> bool:
        """Whether a server, rib or built-in group is in the profile."""
        return name is None or self._get(name).includes(id)

    def allows(self, name: str | None, spec: Spec) -> bool:
        if name is None:
            return True
        profile = self._get(name)
        return (
            profile.includes(owner(spec.name) or "")
            and (spec.read_only or not profile.read_only)
            and (profile.tools is None or any(matches(pattern, spec) for pattern in profile.tools))
            and not any(matches(pattern, spec) for pattern in profile.disabled_tools)
        )

    def asks_for(self, name: str | None, spec: Spec) -> bool:
        """Whether the profile names this built-in tool or its group, rather than just not excluding it."""
        if name is None:
            return False
        profile = self._get(name)
        return owner(spec.name) in (profile.builtins or ()) or any(
            matches(pattern, spec) for pattern in profile.tools or ()
        )

    def _get(self, name: str) -> Profile:
        """A profile that was deleted while a session or a run uses it has nothing."""
        return self._settings.config.profiles.get(name, _EMPTY)
