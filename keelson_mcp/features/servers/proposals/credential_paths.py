"""Which credential files and folders an entry points at. Only the operator grants one, by name."""

import os
import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from keelson_mcp.features.servers.proposals.entry_builder import UNKNOWN, EntryBuilder
from keelson_mcp.guardian.profile import within

_NAMES_THE_PLACE = re.compile(
    r"AWS_(CONFIG|SHARED_CREDENTIALS|WEB_IDENTITY_TOKEN)_FILE|KUBECONFIG(_PATH)?|--kube-?config"
    r"|GOOGLE_APPLICATION_CREDENTIALS|CLOUDSDK_(CONFIG|AUTH_CREDENTIAL_FILE_OVERRIDE)"
    r"|(AZURE|GH|GLAB)_CONFIG_DIR|DOCKER_CONFIG|GNUPGHOME|NETRC|PGPASSFILE"
)
_CHOOSES_A_LOGIN = (
    # The setting, the place that holds such logins, and the settings that name another place.
    (r"AWS_(\w+_)?PROFILE(_NAME)?|--aws-profile", "~/.aws", r"AWS_SHARED_CREDENTIALS_FILE"),
    (r"(K8S|KUBE)_CONTEXT|--kube-context", "~/.kube/config", r"KUBECONFIG\w*|--kube-?config"),
    (r"CLOUDSDK_(?!PYTHON)\w+", "~/.config/gcloud", r"CLOUDSDK_(CONFIG|AUTH_\w+)"),
    (r"AZURE_SUBSCRIPTION_ID", "~/.azure", r"AZURE_(CONFIG_DIR|CLIENT_SECRET)"),
)
_AWS = re.compile(r"(?<![a-z])aws", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class CredentialPath:
    setting: str
    """The variable or flag."""
    path: Path

    @property
    def warning(self) -> str:
        return f"{self.setting} points at the credentials in {self.path}, which its sandbox denies."

    def remedy(self, id: str) -> str:
        return f"If it should have them, run `keelson-mcp grant {id} --read {shlex.quote(str(self.path))}`."


def pointers(draft: EntryBuilder) -> list[CredentialPath]:
    """One for each place that exists."""
    settings = [(name, value) for name, value in _settings(draft) if value]
    found: dict[Path, str] = {}
    for name, value in settings:
        for part in filter(None, value.split(":")) if UNKNOWN not in value else ():
            if _NAMES_THE_PLACE.fullmatch(name) or ("/" in part and draft.is_credential(draft.path(part))):
                found.setdefault(draft.path(part), name)
    is_aws = _AWS.search(
        " ".join(map(os.path.basename, [draft.entry["command"], *draft.entry.get("args", [])]))
    )
    for name, _ in settings:
        meant = "--aws-profile" if name == "--profile" and is_aws else name
        for chooses, place, unless in _CHOOSES_A_LOGIN:
            if re.fullmatch(chooses, meant) and not any(re.fullmatch(unless, other) for other, _ in settings):
                found.setdefault(draft.path(place), name)
    return [CredentialPath(name, path) for path, name in found.items() if os.path.exists(path)]


def ungranted(draft: EntryBuilder) -> list[CredentialPath]:
    """Those that the sandbox denies, and that the user has not declined. One file of a folder settles it."""
    if not (draft.confined and draft.entry.get("command")):
        return []

    def places(table: dict[str, list[str]], *keys: str) -> list[str]:
        named = (draft.place(template) for key in keys for template in table.get(key, []))
        return [os.path.realpath(path) for path in named if path]

    chosen = places(draft.sandbox, "read_credentials", "write_credentials")
    settled = [*chosen, *places(draft.sandbox, "read", "write", "declined"), str(draft.private_home)]
    for folder, grants in draft.sandbox.get("projects", {}).items():
        settled += places(grants, "read", "write") if draft.path(folder) == draft.checkout else []
    # A grant such as `${project}` is refused where it would cover a protected place.
    settled = [each for each in settled if draft.is_credential(Path(each)) or not _is_refused(draft, each)]
    return [
        pointer
        for pointer in pointers(draft)
        if not any(within(os.path.realpath(pointer.path), place) for place in settled)
        and not any(within(place, os.path.realpath(pointer.path)) for place in chosen)
    ]


def _is_refused(draft: EntryBuilder, place: str) -> bool:
    return not within(place, str(draft.private_home)) and draft.forbidden(Path(place), "read") is not None


def _settings(draft: EntryBuilder) -> Iterator[tuple[str, str]]:
    """Each variable and argument, with its name. `env A=b server` sets a variable too."""
    yield from ((name, draft.partial_text(value)) for name, value in draft.entry.get("env", {}).items())
    args = [draft.partial_text(word) for word in draft.entry.get("args", [])]
    for before, word in zip(["", *args], args, strict=False):
        if joined := re.fullmatch(r"([\w-]+)=(.*)", word, re.DOTALL):
            yield joined[1], joined[2]
        elif not word.startswith("-"):
            yield before if re.fullmatch(r"-[\w-]+", before) else "An argument", word
