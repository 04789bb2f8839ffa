"""Gives a child the part of the user's git config that decides what a commit holds.

The user's own files may hold tokens. They are copied into the private home, less every key that is not listed
below. One private home serves many projects at once, so `includeIf` is kept for git to evaluate.
"""

import hashlib
import os
import re
import shutil
import subprocess
from functools import lru_cache
from pathlib import Path

from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.guardian.launch import Launch
from keelson_mcp.guardian.runtimes.inferred_grants import InferredGrants
from keelson_mcp.system.atomic_write import replace_file
from keelson_mcp.system.file_reads import read_regular

_KEPT = re.compile(
    r"(user|author|committer)\.(name|email)|user\.useconfigonly|core\.(autocrlf|eol|safecrlf)"
    r"|init\.defaultbranch|safe\.directory|pull\.(rebase|ff)|merge\.ff|filter\.lfs\.\w+"
)
_INCLUDE = re.compile(r"include\.path|includeif\..*\.path")
_COPIED = {"core.excludesfile": "ignore", "core.attributesfile": "attributes"}
_MAX_DEPTH = 10  # As in git.


def copy_git_config(launch: Launch, private_home: Path, inferred: InferredGrants) -> dict[Path, Path]:
    """Write the filtered copies. Returns a map from each of the user's files to its copy."""
    if not (git := trusted_git(launch, inferred)):
        return {}
    copier = _ConfigCopier(git, launch.user_home, private_home, inferred)
    defaults = launch.user_config / "git"
    text = "".join(copier.copy(key, defaults / name) for key, name in _COPIED.items())
    configs = user_configs(launch)
    text += "".join(map(copier.translate, configs))
    # The child owns this folder. A rename replaces a link that it planted, whereas a write would follow it.
    for name, content in (*copier.files.items(), (".gitconfig", os.fsencode(text))):
        replace_file(private_home / name, content, flush=False)
    return copier.copies | dict.fromkeys(configs, private_home / ".gitconfig")


def trusted_git(launch: Launch, inferred: InferredGrants) -> str | None:
    """The host runs it unconfined, so it must not be one that the child could have written."""
    folders = [os.path.realpath(folder) for folder in ("/usr/bin", *launch.search_path)]
    return shutil.which("git", path=":".join(f for f in folders if not inferred.is_tainted(Path(f))))


def user_configs(launch: Launch) -> tuple[Path, ...]:
    named = launch.caller_env.get("GIT_CONFIG_GLOBAL", "")
    return (Path(named),) if named else (launch.user_config / "git/config", launch.user_home / ".gitconfig")


class _ConfigCopier:
    def __init__(self, git: str, user_home: Path, private_home: Path, inferred: InferredGrants) -> None:
        self._git, self._home, self._private, self._inferred = git, user_home, private_home, inferred
        self.copies: dict[Path, Path] = {}
        self.files: dict[str, bytes] = {}

    def translate(self, config: Path, depth: int = 0) -> str:
        if depth > _MAX_DEPTH or not (content := read_regular(config)):
            return ""
        text = ""
        for key, value in parse_config(self._git, config, content):
            if _KEPT.fullmatch(key):
                text += _setting(key, self._expand(value) if key == "safe.directory" else value)
            elif self._inferred.is_tainted(config):
                continue  # A child may have written it, and must not choose which files are copied.
            elif key in _COPIED:
                text += self.copy(key, Path(self._expand(value))) or _setting(key, value)
            elif _INCLUDE.fullmatch(key):
                included = self.translate(config.parent / self._expand(value), depth + 1)
                text += _setting(self._anchor(key, config), self._keep(os.fsencode(included)))
        return text

    def copy(self, key: str, file: Path) -> str:
        if not (file.is_absolute() and os.path.isfile(file)):
            return ""
        if self._inferred.is_tainted(file):  # The child can read it directly, and may have put a link there.
            return _setting(key, str(file))
        self.copies[file] = Path(self._keep(read_regular(file)))
        return _setting(key, str(self.copies[file]))

    def _keep(self, content: bytes) -> str:
        name = f".git-seed-{hashlib.sha256(content).hexdigest()[:16]}"
        self.files[name] = content
        return str(self._private / name)

    def _expand(self, path: str) -> str:
        return f"{self._home}{path[1:]}" if path.startswith("~/") else path

    def _anchor(self, key: str, config: Path) -> str:
        """In a condition, `~/` and `./` could come to mean the private home."""
        roots = {"~": os.path.realpath(self._home), ".": os.path.dirname(os.path.realpath(config))}
        return re.sub(r"^(includeif\.gitdir(?:/i)?:)([~.])(?=/)", lambda m: m[1] + roots[m[2]], key)


@lru_cache(maxsize=32)
def parse_config(git: str, config: Path, content: bytes) -> list[tuple[str, str]]:
    command = [git, "config", "--file", "-", "--no-includes", "--null", "--list"]
    result = subprocess.run(command, input=content, capture_output=True, cwd="/", env={}, check=False)
    if result.returncode:
        raise Refusal(
            "bad_git_config",
            f"git cannot read {config}: {os.fsdecode(result.stderr).strip()}.",
            f"Correct it; `git config --file {config} --list` shows the fault.",
        )
    entries = (entry.partition("\n") for entry in os.fsdecode(result.stdout).split("\0") if entry)
    return [(key, value if has_value else "true") for key, has_value, value in entries]


def _setting(key: str, value: str) -> str:
    section, _, rest = key.partition(".")
    subsection, _, name = rest.rpartition(".")
    header = f"{section} {_quote(subsection)}" if subsection else section
    return f"[{header}]\n\t{name} = {_quote(value)}\n"


def _quote(text: str) -> str:
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n") + '"'
