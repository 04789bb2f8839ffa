"""Builds a release from a source: a venv, and the record of what it contains.

A build backend is the rib's code, so uv runs confined to the new release's folder. The rib is then imported,
with no network and no data, to get its manifest. The host reads no file that either step wrote.
"""

import asyncio
import os
import shutil
from collections.abc import Callable
from dataclasses import replace
from importlib import metadata
from pathlib import Path

from keelson_mcp.contract.caller import Caller
from keelson_mcp.contract.json import Json
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.core import Core
from keelson_mcp.features.ribs import record as records
from keelson_mcp.features.ribs.launcher import PYTHON, child_target, interpreter, sandbox_of
from keelson_mcp.features.ribs.process import ENTRY, as_rib
from keelson_mcp.features.ribs.record import RibRecord
from keelson_mcp.features.ribs.sources import PackageSource
from keelson_mcp.features.servers.health import Health
from keelson_mcp.features.servers.instance import Instance
from keelson_mcp.features.servers.local.child import ChildTarget
from keelson_mcp.features.servers.local.packages import files
from keelson_mcp.features.servers.local.packages.fetch import MAX_SECONDS, run_installer
from keelson_mcp.features.servers.log import ServerLog, Stderr
from keelson_mcp.guardian import Sandbox
from keelson_mcp.system.tasks import Tasks, finish_in_thread

_NOT_COPIED = frozenset({"__pycache__", "node_modules", ".tox", ".env"})
INPUT_OPTIONS = [f"--{name}=tmp/inputs/{name}" for name in ("excludes", "constraints", "build-constraints")]
"""Gives uv the files that `prepare` wrote. The paths are relative, since uv splits them at spaces."""


async def build(
    core: Core, source: PackageSource, release: Path, caller: Caller, report: Callable[[str], None]
) -> RibRecord:
    """Build into `release`, a new folder that is alone in its parent. Raises `Refusal`."""
    log = ServerLog(release.with_name("build.log"), core.redactor)
    scratch = release.with_name("scratch")
    target = child_target(core, "being added", release, scratch, Sandbox(network=False), caller, log)
    if local := source.path or source.repository:
        await _check_sandbox(target, Sandbox(read=(local,)), f"A build cannot be given {local}.")
    requirement = await finish_in_thread(prepare, source, release)
    await _install(target, source, requirement, release, report)
    await finish_in_thread(files.remove, release / "tmp")
    described = await _describe(target, source)
    record = records.parse(described | {"source": source.text, "folder": release.name, "python": PYTHON})
    id = record.manifest.id
    sandbox = sandbox_of(id, record.manifest.needs, replace(caller, project=None), scratch)
    await _check_sandbox(target, sandbox, f"The rib {id} cannot have the sandbox that it declares.")
    return record


async def _check_sandbox(target: ChildTarget, sandbox: Sandbox, problem: str) -> None:
    try:
        await target.guardian.vet(replace(target.launch, sandbox=sandbox))
    except Refusal as refusal:
        remedy = "Create it, and try again." if refusal.code == "missing_grant" else ""
        raise Refusal(refusal.code, f"{problem} {refusal.message}", remedy) from None


def prepare(source: PackageSource, release: Path) -> str:
    """Return the requirement for uv to install. Backends write into a project, so they get a copy."""
    (inputs := release / "tmp/inputs").mkdir(mode=0o700, parents=True)
    (inputs / "excludes").write_text("keelson-mcp\n")
    (inputs / "build-constraints").write_text("keelson-mcp<0\n")
    # A rib may bring its own copy of what the contract imports, but only one that the contract can use.
    constraints = [
        r
        for r in metadata.requires("keelson-mcp") or ()
        if r.startswith(("pydantic>", "msgspec", "simplejson"))
    ]
    constraints += [r for r in metadata.requires("pydantic") or () if "==" not in r]
    (inputs / "constraints").write_text("\n".join(constraints))
    if source.path is None:
        return source.text
    (copy := release / "tmp/source" / source.path.name).parent.mkdir()
    if source.path.is_dir():
        shutil.copytree(source.path, copy, symlinks=True, ignore=_ignored)
    else:
        shutil.copyfile(source.path, copy)
    return copy.as_uri()


def _ignored(folder: str, names: list[str]) -> list[str]:
    def is_source(path: Path) -> bool:
        plain = path.is_symlink() or path.is_file() or path.is_dir()
        return plain and path.name not in _NOT_COPIED and not os.path.exists(path / "pyvenv.cfg")

    return [name for name in names if not is_source(Path(folder, name))]


async def _install(
    target: ChildTarget, source: PackageSource, requirement: str, release: Path, report: Callable[[str], None]
) -> None:
    from uv import find_uv_bin

    uv, python = find_uv_bin(), interpreter()
    options = ("--python=venv/bin/python", "--compile-bytecode", *INPUT_OPTIONS)
    steps = (
        ("venv", "--relocatable", "--no-project", f"--python={python}", "venv"),
        ("pip", "install", *options, "--", requirement),
    )
    env = {"UV_CACHE_DIR": f"{release}/tmp/cache", "UV_NO_CONFIG": "1", "NO_COLOR": "1"}
    sandbox = Sandbox(read=(source.repository,) if source.repository else ())
    # The guardian lets uv read the Python first on its PATH.
    search = ":".join([os.path.dirname(python), *target.launch.search_path])
    launch = replace(
        target.launch,
        env=env,
        private_home=release,
        sandbox=sandbox,
        caller_env={**target.launch.caller_env, "PATH": search},
        own_read=(),
    )
    for step in steps:
        output = Stderr(target.log)
        code = await run_installer(target, replace(launch, argv=(uv, *step)), output, report)
        if code != 0:
            cause = f"took over {MAX_SECONDS // 60} minutes" if code is None else f"ended with status {code}"
            message = "\n".join([f"{source.text} could not be installed: uv {cause}.", *output.last])
            raise Refusal("build_failed", message, "Correct that, and try again.")


async def _describe(target: ChildTarget, source: PackageSource) -> Json:
    tasks = Tasks()
    instance = Instance(target.id, target.id, ENTRY, target, Health(), tasks, lambda catalog: None)
    try:
        with as_rib():
            client = await instance.start(prefer_stateless=False)
            async with asyncio.timeout(ENTRY.startup_timeout):
                return await client.ask("rib/describe", {})
    except (Refusal, TimeoutError) as error:
        cause = error.message if isinstance(error, Refusal) else "It did not give its manifest in time."
        raise Refusal("bad_rib", f"{source.text} was built, but could not be loaded. {cause}") from None
    finally:
        await instance.stop()
        await tasks.close()
