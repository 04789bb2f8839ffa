"""Reads an `npx` or `uvx` command line: what it would fetch, and what it would then run. Pure."""

import hashlib
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from keelson_mcp.contract.json import encode

Option = tuple[str, str | None]

NPM_VALUED = """
    -p --package -c --call --registry --cache --loglevel --tag --before --min-release-age --node-options
    --proxy --https-proxy --noproxy --cafile --omit --include --allow-scripts --script-shell --shell
    --prefix -C --userconfig --globalconfig -w --workspace
"""
_NPM_LOCAL = "--no --no-install --prefix -C --userconfig --globalconfig -w --workspace --workspaces"
_NPM_IDLE = """
    -y --yes -q --quiet -s --silent --loglevel --cache --offline --prefer-offline --prefer-online
    --ignore-existing --script-shell --shell -g --global
"""
UV_VALUED = """
    --from -w --with --with-editable --with-requirements -c --constraints --constraint -b --build-constraints
    --overrides --env-file --python-platform --torch-backend --index --default-index -i --index-url
    --extra-index-url -f --find-links --index-strategy --keyring-provider -P --upgrade-package --upgrade-group
    --resolution --prerelease --prerelease-package --fork-strategy --exclude-newer --exclude-newer-package
    --no-sources-package --reinstall-package --link-mode -C --config-setting --config-settings-package
    --no-build-isolation-package --no-build-package --no-binary-package --cache-dir --refresh-package
    -p --python --python-preference --color --tls-ca-store --allow-insecure-host --directory --project
    --config-file
"""
_UV_LOCAL = """
    --with-editable --with-requirements -c --constraints --constraint -b --build-constraints --overrides
    --env-file --directory --project --config-file
"""
_UV_IDLE = "-q -qq --quiet -n --no-cache --cache-dir --offline --refresh --isolated --link-mode --color"
_PATH = re.compile(r"(^|@\s*)(\.|/|~|(git\+)?file:)|^[^:]*\.(whl|tgz|tar\.gz|zip)$")
_PYTHON_NAME = re.compile(r"[A-Za-z0-9][\w.-]*+(?![+:])")
_PYTHON_ITSELF = re.compile(r"(python|pypy)w?[\d.]*(@.*)?")


@dataclass(frozen=True)
class PackageRequest:
    """What to fetch. A change to any of it is another fetch."""

    tool: Literal["npm", "uv"]
    packages: tuple[str, ...]
    options: tuple[str, ...]
    """For the tool, as they were written."""
    registries: Mapping[str, str] = field(default_factory=dict)
    """The variables with which the entry chooses a registry."""

    @property
    def digest(self) -> str:
        return hashlib.sha256(encode(vars(self))).hexdigest()


@dataclass(frozen=True)
class PackageCommand:
    request: PackageRequest
    program: str | None
    """`None` is the package's own."""
    args: tuple[str, ...]
    node_options: str | None = None


def parse(argv: Sequence[str]) -> PackageCommand | None:
    """`None` for any other command, and for one that needs local files, which a fetch cannot read."""
    match [os.path.basename(argv[0]), *argv[1:]]:
        case ["npx", *words]:
            return _npm(*_split(words, NPM_VALUED))
        case ["npm", "exec" | "x", *words]:
            return _npm(*_split(words, NPM_VALUED, anywhere=True))
        case ["uvx", *words] | ["uv", "tool", "run", *words]:
            return _uv(*_split(words, UV_VALUED))
    return None


def python_name(requirement: str) -> str | None:
    """`None` for a bare URL."""
    return found[0] if (found := _PYTHON_NAME.match(requirement)) else None


def _split(words: Sequence[str], valued: str, *, anywhere: bool = False) -> tuple[list[Option], list[str]]:
    """The runner's options, and the rest. Only `npm exec` takes options after the package too."""
    options, rest, pending, takes_value = list[Option](), list[str](), iter(words), valued.split()
    for word in pending:
        name, equals, value = word.partition("=")
        if word == "--":
            break
        if not word.startswith("-"):
            rest.append(word)
            if not anywhere:
                break
        elif word in takes_value:
            options.append((word, next(pending, "")))
        elif name not in takes_value and word[:2] in takes_value:
            options.append((word[:2], word[2:]))
        else:
            options.append((name, value if equals else None))
    return options, [*rest, *pending]


def _values(options: list[Option], names: str) -> list[str]:
    return [value or "" for name, value in options if name in names.split()]


def _others(options: list[Option], names: str) -> tuple[str, ...]:
    kept = [(name, value) for name, value in options if name not in names.split()]
    return tuple(name if value is None else f"{name}={value}" for name, value in kept)


def _npm(options: list[Option], rest: list[str]) -> PackageCommand | None:
    packages, program = _values(options, "-p --package"), None
    if scripts := _values(options, "-c --call"):
        program, rest = "sh", ["-c", scripts[-1]]
    elif not rest:
        return None
    elif packages:
        program, *rest = rest
    else:
        packages, rest = rest[:1], rest[1:]
    if not packages or _values(options, _NPM_LOCAL) or any(map(_PATH.search, packages)):
        return None
    others = _others(options, f"-p --package -c --call --node-options {_NPM_IDLE}")
    node_options = " ".join(_values(options, "--node-options")) or None
    return PackageCommand(PackageRequest("npm", tuple(packages), others), program, tuple(rest), node_options)


def _uv(options: list[Option], rest: list[str]) -> PackageCommand | None:
    sources = _values(options, "--from")
    if not rest or _values(options, _UV_LOCAL) or (not sources and _PYTHON_ITSELF.fullmatch(rest[0])):
        return None
    package = sources[-1] if sources else rest[0]
    places = _values(options, "-w --with -f --find-links --index --default-index -i --index-url")
    if any(map(_PATH.search, [package, *places])):
        return None
    request = PackageRequest("uv", (package,), _others(options, f"--from {_UV_IDLE}"))
    return PackageCommand(request, rest[0] if sources else python_name(package), tuple(rest[1:]))
