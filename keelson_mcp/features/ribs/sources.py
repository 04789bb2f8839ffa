"""Parses the source given to `rib add`: a folder, an archive, a git URL or a package name."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote, urlsplit

from keelson_mcp.contract.refusal import Refusal

_ARCHIVES = (".whl", ".tar.gz", ".zip")
_REQUIREMENT = re.compile(r"[A-Za-z0-9][\w.-]*(\[[\w., -]*\])? *([<>=!~]=?[\w.*+!<>=~, -]+)?")
_CLONE_IT = "A build has no logins or keys. Clone or download it yourself, and give that path."


@dataclass(frozen=True)
class PackageSource:
    text: str
    """Independent of the working folder. `rib update` fetches it again."""
    path: Path | None = None
    """A folder or an archive, which the build gets a copy of."""
    repository: Path | None = None
    """A git repository on this machine, which the build may read."""


def anchor(typed: str) -> str:
    """Make a local source an absolute path, so that it is never looked up in a package index."""
    path = os.path.expanduser(typed := typed.strip())
    is_path = "://" not in typed and (typed.startswith((".", "~")) or typed.endswith(_ARCHIVES))
    is_path = is_path or os.path.exists(path) or ("/" in typed and ":" not in typed)
    return os.path.abspath(path) if is_path else typed


def parse(text: str) -> PackageSource:
    if text.startswith("/"):
        return _local(Path(text))
    if re.match(r"(git\+)?ssh://|[\w.-]+@[\w.-]+:(?!//)", text):
        raise Refusal("bad_arguments", "A rib cannot be fetched over SSH.", _CLONE_IT)
    if re.match(r"(git\+)?(https?|file)://\S+$", text):
        return _url(text)
    if _REQUIREMENT.fullmatch(text):
        return PackageSource(text)
    raise Refusal("bad_arguments", "A rib's source is a path, a git URL, a wheel or a package's name.")


def _local(path: Path) -> PackageSource:
    if not os.path.exists(path):
        raise Refusal("unknown_source", f"{path} does not exist.")
    is_project = any(os.path.isfile(path / name) for name in ("pyproject.toml", "setup.py"))
    if not (is_project or (path.is_file() and path.name.endswith(_ARCHIVES))):
        message = f"{path} is neither a folder with a pyproject.toml nor a wheel."
        raise Refusal("bad_arguments", message, "`keelson-mcp rib new ID` makes such a folder.")
    return PackageSource(str(path), path=path)


def _url(text: str) -> PackageSource:
    try:
        parts = urlsplit(url := text.removeprefix("git+"))
    except ValueError:
        raise Refusal("bad_arguments", "The rib's URL is not valid.", "Check its host.") from None
    if "@" in parts.netloc:
        raise Refusal("bad_arguments", "The URL holds a login, which the rib's code could read.", _CLONE_IT)
    if url == text and parts.path.endswith(_ARCHIVES):
        return _local(Path(unquote(parts.path))) if parts.scheme == "file" else PackageSource(url)
    if parts.scheme != "file":
        return PackageSource(f"git+{url}")
    repository = Path(unquote(parts.path.rpartition("@")[0] or parts.path))
    if not os.path.isdir(repository):
        raise Refusal("unknown_source", f"The repository {repository} does not exist.")
    return PackageSource(f"git+{url}", repository=repository)
