"""Finds the credential files and folders that an entry points at. Only the operator grants one, by name."""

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


def pointers(builder: EntryBuilder) -> list[CredentialPath]:
    """The credential paths that the entry points at and that exist."""
    settings = [(name, value) for name, value in _settings(builder) if value]
    found: dict[Path, str] = {}
    for name, value in settings:
        for part in filter(None, value.split(":")) if UNKNOWN not in value else ():
            if _NAMES_THE_PLACE.fullmatch(name) or (
                "/" in part and builder.is_credential(builder.path(part))
            ):
                found.setdefault(builder.path(part), name)
    is_aws = _AWS.search(
        " ".join(map(os.path.basename, [builder.entry["command"], *builder.entry.get("args", [])]))
    )
    for name, _ in settings:
        meant = "--aws-profile" if name == "--profile" and is_aws else name
        for chooses, place, unless in _CHOOSES_A_LOGIN:
            if re.fullmatch(chooses, meant) and not any(re.fullmatch(unless, other) for other, _ in settings):
                found.setdefault(builder.path(place), name)
    return [CredentialPath(name, path) for path, name in found.items() if os.path.exists(path)]


def ungranted(builder: EntryBuilder) -> list[CredentialPath]:
    """The paths that are neither granted nor declined. A grant of one file counts for its folder."""
    if not (builder.confined and builder.entry.get("command")):
        return []

    def places(table: dict[str, list[str]], *keys: str) -> list[str]:
        named = (builder.place(template) for key in keys for template in table.get(key, []))
        return [os.path.realpath(path) for path in named if path]

    chosen = places(builder.sandbox, "read_credentials", "write_credentials")
    settled = [*chosen, *places(builder.sandbox, "read", "write", "declined"), str(builder.private_home)]
    for folder, grants in builder.sandbox.get("projects", {}).items():
        settled += places(grants, "read", "write") if builder.path(folder) == builder.checkout else []
    # A grant such as `${project}` is refused where it would cover a protected place.
    settled = [
        each for each in settled if builder.is_credential(Path(each)) or not _is_refused(builder, each)
    ]
    return [
        pointer
        for pointer in pointers(builder)
        if not any(within(os.path.realpath(pointer.path), place) for place in settled)
        and not any(within(place, os.path.realpath(pointer.path)) for place in chosen)
    ]


def _is_refused(builder: EntryBuilder, place: str) -> bool:
    return not within(place, str(builder.private_home)) and builder.forbidden(Path(place), "read") is not None


def _settings(builder: EntryBuilder) -> Iterator[tuple[str, str]]:
    """Each variable and argument, with its name. `env A=b server` sets a variable too."""
    yield from ((name, builder.partial_text(value)) for name, value in builder.entry.get("env", {}).items())
    args = [builder.partial_text(word) for word in builder.entry.get("args", [])]
    for before, word in zip(["", *args], args, strict=False):
        if joined := re.fullmatch(r"([\w-]+)=(.*)", word, re.DOTALL):
            yield joined[1], joined[2]
        elif not word.startswith("-"):
            yield before if re.fullmatch(r"-[\w-]+", before) else "An argument", word
