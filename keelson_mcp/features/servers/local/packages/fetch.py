"""Fetches a package with npm or uv, confined to a new, empty folder. Only this step needs the network."""

import asyncio
import contextlib
import os
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from keelson_mcp.contract.json import decode
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.features.servers.local.child import ChildTarget
from keelson_mcp.features.servers.local.packages import files
from keelson_mcp.features.servers.local.packages.command_line import PackageRequest, python_name
from keelson_mcp.features.servers.log import Stderr
from keelson_mcp.guardian import Launch, Sandbox
from keelson_mcp.guardian.environment import without_login
from keelson_mcp.guardian.pipes import read_pipe

MAX_SECONDS = 15 * 60
REPORT_SECONDS = 2
PROGRAMS = {"npm": "node_modules/.bin", "uv": "env/bin"}
"""Where a package's folder has its commands."""

# uvx builds the environment exactly as it would for the server, and this takes it out of uv's cache.
_KEEP_ENVIRONMENT = """
import importlib.metadata as metadata, json, os, sys
if sys.argv[1]:
    package = metadata.distribution(sys.argv[1])
else:
    package = next(d for d in metadata.distributions() if d.read_text("direct_url.json"))
origin = json.loads(package.read_text("direct_url.json") or "{}")
commit = origin.get("vcs_info", {}).get("commit_id", "")[:10]
facts = [package.metadata["Name"], package.version + (commit and "+" + commit)]
with open("package/fetched.json", "w") as file:
    json.dump(facts, file)
os.rename(os.path.realpath(sys.prefix), "package/env")
"""


@dataclass(frozen=True)
class Fetched:
    versions: Mapping[str, str]
    """Of the packages that were asked for, by name."""
    program: str | None
    """The command that runs where none is named."""


def label(request: PackageRequest) -> str:
    return ", ".join(p if "://" not in p else without_login(p) for p in request.packages)


def is_servers_own(path: str, launch: Launch) -> bool:
    """Whether the server could have put a program there, for the fetch to run."""
    writable = [launch.private_home, *(launch.sandbox.write if launch.sandbox else ())]
    spellings = Path(path), Path(os.path.realpath(path))
    return any(found.is_relative_to(os.path.realpath(folder)) for found in spellings for folder in writable)


async def fetch(
    child: ChildTarget, request: PackageRequest, stage: Path, report: Callable[[str], None]
) -> Fetched:
    """Install into `stage/package`. `stage` is the step's home, and `stage/tmp` has its caches."""
    package = stage / "package"
    package.mkdir(mode=0o700, parents=True)
    argv, env = (_npm if request.tool == "npm" else _uv)(child.launch.argv, request, stage)
    beside = [os.path.dirname(argv[0])] if "/" in argv[0] else []
    # The entry's PATH chooses the Node or Python that the package is built for.
    searched = (*child.launch.env.get("PATH", "").split(":"), *child.launch.search_path, *beside)
    folders = [f for f in searched if os.path.isabs(f) and not is_servers_own(f, child.launch)]
    launch = Launch(
        argv=argv,
        cwd=None,
        env={**request.registries, **env, "NO_COLOR": "1"},
        private_home=stage,
        sandbox=Sandbox(),
        caller_env={**child.launch.caller_env, "PATH": ":".join(folders)},
        allow_unconfined=child.launch.allow_unconfined,
    )
    output = Stderr(child.log)
    child.log.note(f"fetching {label(request)}")
    code = await run_installer(
        child, launch, output, lambda detail: report(f"Fetching {label(request)}{detail}")
    )
    if code == 0:
        try:
            return _npm_metadata(package) if request.tool == "npm" else _uv_metadata(package)
        except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            cause = f"what {request.tool} installed cannot be read ({error!r})"
    elif code is None:
        cause = f"{request.tool} had not finished after {MAX_SECONDS // 60} minutes"
    else:
        cause = f"{request.tool} ended with status {code}"
    raise Refusal(
        "fetch_failed",
        "\n".join([f"{label(request)} could not be fetched for {child.id}: {cause}.", *output.last]),
        f"Check its name and the network, then run `keelson-mcp update {child.id}`. A fetch has no logins: "
        "install a private package yourself, and give its program as `command`.",
    )


def _npm(
    argv: tuple[str, ...], request: PackageRequest, stage: Path
) -> tuple[tuple[str, ...], dict[str, str]]:
    (stage / "package/package.json").write_text("{}")
    beside = os.path.join(os.path.dirname(argv[0]), "npm")
    options = ("--no-audit", "--no-fund", "--no-update-notifier", "--loglevel=http", *request.options)
    env = {
        "npm_config_cache": f"{stage}/tmp/cache",
        "npm_package_config_node_gyp_devdir": f"{stage}/tmp/headers",
        "npm_config_fetch_retry_mintimeout": "1000",  # Or a machine that is offline learns so after 70 s.
        "npm_config_fetch_retry_maxtimeout": "4000",
    }
    return (beside, "install", f"--prefix={stage}/package", *options, "--", *request.packages), env


def _uv(
    argv: tuple[str, ...], request: PackageRequest, stage: Path
) -> tuple[tuple[str, ...], dict[str, str]]:
    runner, (package,) = argv[:1] if argv[0].endswith("uvx") else argv[:3], request.packages
    keep = ("python", "-I", "-c", _KEEP_ENVIRONMENT, python_name(package) or "")
    env = {"UV_CACHE_DIR": f"{stage}/tmp/cache", "UV_PYTHON_INSTALL_DIR": f"{stage}/package/python"}
    return (*runner, *request.options, f"--from={package}", *keep), env


def _npm_metadata(package: Path) -> Fetched:
    names = decode(files.read(package, "package.json"))["dependencies"]
    manifests = {name: decode(files.read(package, f"node_modules/{name}/package.json")) for name in names}
    first = next(iter(manifests.values()))
    own, programs = first["name"].rpartition("/")[2], first.get("bin") or {}
    if isinstance(programs, dict) and own not in programs:
        own = next(iter(programs)) if len(set(programs.values())) == 1 else None
    versions = {name: str(manifest.get("version")) for name, manifest in manifests.items()}
    return Fetched(versions, own and os.path.basename(own))


def _uv_metadata(package: Path) -> Fetched:
    name, version = map(str, decode(files.read(package, "fetched.json")))
    return Fetched({name: version}, name)


async def run_installer(
    child: ChildTarget, launch: Launch, log: Stderr, report: Callable[[str], None]
) -> int | None:
    """The exit code, or `None` if it took too long. However this ends, no process is left."""
    began = time.monotonic()
    report("")
    process = await child.guardian.spawn(launch)
    os.close(process.stdin)

    async def relay(fd: int) -> None:
        reader = asyncio.StreamReader()
        pipe = await read_pipe(os.fdopen(fd, "rb", 0), asyncio.StreamReaderProtocol(reader))
        with contextlib.closing(pipe):
            while data := await reader.read(65536):
                log.feed(data)

    relays = asyncio.gather(relay(process.stdout), relay(process.stderr))
    try:
        while not (await asyncio.wait([process.ended], timeout=REPORT_SECONDS))[0]:
            if (seconds := time.monotonic() - began) > MAX_SECONDS:
                return None
            report(f", {seconds:.0f} s" + (f": {log.last[-1].strip()[:120]}" if log.last else ""))
        return process.ended.result()
    finally:
        await process.stop(0)
        await relays
        if process.ended.result() and (denied := process.denied(failed=True)):
            log.feed(f"\n{denied}\n".encode())
        log.finish()
