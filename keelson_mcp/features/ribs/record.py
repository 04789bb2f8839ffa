"""The record of an installed rib, in `ribs/ID/rib.json`.

Most of it comes from the rib, so it is validated.
"""

import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Annotated

from pydantic import Field, TypeAdapter, ValidationError

from keelson_mcp.contract.json import Json, decode, encode, size_of
from keelson_mcp.contract.manifest import TAGS_BOUNDS, Function, Manifest, tags_hook
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.contract.rib import POLICY_SECONDS
from keelson_mcp.settings.base import check_id
from keelson_mcp.settings.network_rules import parse_host
from keelson_mcp.system.atomic_write import replace_file

FILE = "rib.json"
PATTERNS_FILE = "judges"
"""The patterns of its policies, one per line. A separate file, so they survive an unreadable record."""
MAX_BYTES = 4 * 1024 * 1024
MAX_FUNCTIONS = 1000
MAX_GRANTS = 50
"""Paths, hosts and policy patterns together. The operator must be able to read them all."""
_GRANT = re.compile(r"(/|~/|\$\{project\}(/|$))[^$]*")
Word = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.+!-]{1,100}$")]


@dataclass(frozen=True)
class RibRecord:
    source: str
    folder: Annotated[str, Field(pattern=r"^release-[0-9a-f]+$")]
    """The folder beside the record that holds the venv."""
    python: Word
    package: Word
    version: Word
    commit: Word | None
    manifest: Manifest


@cache
def _adapter() -> TypeAdapter[RibRecord]:
    return TypeAdapter(RibRecord)


def parse(data: object) -> RibRecord:
    """Validate a record. Raises `Refusal` for the first rule that it breaks."""
    if size_of(data) > MAX_BYTES:
        raise Refusal(
            "bad_rib", f"The rib's declarations, docs and workflows are over {MAX_BYTES >> 20} MiB."
        )
    try:
        record = _adapter().validate_python(data)
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"]))[:200]
        raise Refusal("bad_rib", f"The rib's manifest is not valid at {place}: {first['msg']}.") from None
    # `Rib.language` runs from the host's own code, so a rib has these hooks even if its record is older.
    for hook in map(tags_hook, record.manifest.languages):
        record.manifest.hooks[hook] = Function({"name": hook}, frozenset(["read"]), TAGS_BOUNDS, True)
    record.manifest.check()
    try:
        _check(record.manifest)
    except ValueError as error:
        raise Refusal("bad_rib", f"The rib {record.manifest.id!r} cannot be used: {error}.") from None
    return record


def _check(manifest: Manifest) -> None:
    check_id(manifest.id)
    if len(manifest.tools) + len(manifest.hooks) > MAX_FUNCTIONS:
        raise ValueError(f"it declares more than {MAX_FUNCTIONS} functions")
    if any(manifest.hooks[name].bounds.seconds > POLICY_SECONDS for name in manifest.policies):
        raise ValueError(f"a policy may take no more than {POLICY_SECONDS} s")
    asked = privileges(manifest)
    if len(asked) > MAX_GRANTS:
        raise ValueError(f"it names more than {MAX_GRANTS} paths, hosts and patterns")
    for text in (manifest.title, *(what for _, what in asked)):
        if len(text) > 300 or not text.isprintable():
            raise ValueError(f"{text[:60]!r} is not one line of up to 300 characters")
    for kind, what in asked:
        if kind in ("read", "write") and (not _GRANT.fullmatch(what) or ".." in what.split("/")):
            raise ValueError(
                f"the path {what!r} must begin with /, ~/ or ${{project}}, with no other $ or .."
            )
    for host in () if isinstance(manifest.needs.network, bool) else manifest.needs.network:
        parse_host(host)


def privileges(manifest: Manifest) -> list[tuple[str, str]]:
    """Everything that the operator is asked to accept, as pairs of a kind and a value."""
    needs = manifest.needs
    hosts = ("any host",) if needs.network is True else needs.network or ()
    patterns = [pattern for patterns in manifest.policies.values() for pattern in patterns]
    # A run has a workflow's sandbox, whatever the rib's own needs are.
    runs = ["write the project and connect to any host"] if manifest.workflows else []
    kinds = {"read": needs.read, "write": needs.write, "network": hosts, "judge": patterns, "run": runs}
    kinds["repeat"] = [
        f"{e.workflow} every {e.every:g} s" for e in manifest.snapshots.values() if e.workflow and e.every
    ]
    kinds["check"] = [
        *(name for c in manifest.checks.values() for name in c.languages if name not in manifest.languages),
        *(f"*{suffix}" for language in manifest.languages.values() for suffix in language.suffixes),
    ]
    return [(kind, what) for kind, named in kinds.items() for what in dict.fromkeys(named)]


def widening(old: Manifest, new: Manifest) -> list[tuple[str, str]]:
    """What `new` asks for that `old` was not given."""
    had = {*privileges(old), *(("read", path) for path in old.needs.write)}
    asked = (each for each in privileges(new) if each not in had)
    return [(kind, what) for kind, what in asked if not (kind == "network" and old.needs.network is True)]


def load(folder: Path) -> RibRecord:
    try:
        record = parse(decode((folder / FILE).read_bytes()))
    except (OSError, ValueError, RecursionError) as error:
        raise Refusal("bad_rib", f"{folder / FILE} cannot be read: {error}.") from None
    if record.manifest.id != folder.name:
        raise Refusal("bad_rib", f"{folder} holds the rib {record.manifest.id!r}.")
    if not (folder / record.folder).is_dir():
        raise Refusal("bad_rib", f"Its venv, in {folder / record.folder}, is missing.")
    return record


def policy_patterns(folder: Path) -> list[str]:
    """The patterns of the calls that a rib's policies cover. If they are unreadable, that is every call."""
    try:
        return (folder / PATTERNS_FILE).read_text("utf-8").splitlines() or ["*"]
    except FileNotFoundError:
        return []
    except (OSError, ValueError):
        return ["*"]


def save(folder: Path, record: RibRecord) -> None:
    """Write the record atomically, which makes its release the installed one."""
    plain: Json = _adapter().dump_python(record)
    for function in (*plain["manifest"]["tools"].values(), *plain["manifest"]["hooks"].values()):
        function["capabilities"] = sorted(function["capabilities"])
    patterns = [what for kind, what in privileges(record.manifest) if kind == "judge"]
    if patterns:
        replace_file(folder / PATTERNS_FILE, "".join(f"{pattern}\n" for pattern in patterns).encode())
    replace_file(folder / FILE, encode(plain))
    if not patterns:
        (folder / PATTERNS_FILE).unlink(missing_ok=True)
