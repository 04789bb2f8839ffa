"""Stand-ins with the layouts of real installations. Each launcher reads the files that the real one does."""

import shlex
import zipfile

import pytest

from keelson_mcp.guardian import Sandbox

# The folder, its launcher, what that reads, and config or data that must stay unreadable.
LAYOUTS = {
    "jdk": (".sdkman/candidates/java/21", "bin/java", "lib/jvm.cfg conf/security/java.security release", "x"),
    "jdk8": ("jdk8", "bin/java", "jre/lib/amd64/jvm.cfg jre/lib/rt.jar lib/tools.jar", "notes"),
    "dotnet": (
        ".dotnet",
        "dotnet",
        "host/fxr/9.0.0/libhostfxr.so shared/Microsoft.NETCore.App/9.0.0/libcoreclr.so",
        "corefx/cryptography/x509stores/my/key.pfx",
    ),
    "dotnet tool": (".dotnet/tools", "tool", ".store/tool/1.0/tool/1.0/tools/net9.0/any/tool.dll", "../x"),
    "go": ("sdk/go1.24", "bin/go", "src/fmt/print.go pkg/tool/linux_amd64/compile VERSION go.env", "../x"),
    "conda": ("miniforge3/envs/a", "bin/node", "conda-meta/history lib/libnode.so.127", ".condarc"),
    "conda's go": ("env", "go/bin/go", "conda-meta/history go/pkg/tool/compile lib/libgcc_s.so", "etc/npmrc"),
    "homebrew": ("brew", "Cellar/jq/1.8/bin/jq", "Cellar/oniguruma/6/lib/libonig.so", "etc/npmrc"),
    "maven": ("maven", "bin/mvn", "lib/maven-core.jar boot/plexus.jar", "conf/settings.xml"),
    "pnpm": (
        ".local/share/pnpm",
        "tool",
        "global/5/node_modules/.modules.yaml global/5/.pnpm/dep@1/node_modules/dep/index.js",
        "store/v10/files/00/of-some-project",
    ),
}


def install(world, kind):
    root, launcher, parts, private = LAYOUTS[kind]
    files = shlex.join(str(world.file(f"{root}/{part}")) for part in parts.split())
    secret = world.file(f"{root}/{private}", "decoy")
    return world.file(f"{root}/{launcher}", f"#!/bin/sh\ncat {files} && echo ran; cat {secret}", 0o755)


async def readable(world, *argv, **more):
    profile = (await world.guardian.plan(world.launch(*argv, **more))).profile
    files = (path for path in world.user.rglob("*") if path.is_file() and ".keelson" not in path.parts)
    return {str(path.relative_to(world.user)) for path in files if profile.can_read(str(path))}


@pytest.mark.parametrize("kind", LAYOUTS)
async def test_a_command_reads_its_installation_but_no_config(world, kind):
    outcome = await world.run(install(world, kind))
    assert outcome.out == "ran", outcome.err


@pytest.mark.parametrize("kind", LAYOUTS)
async def test_so_does_a_program_that_a_server_finds_on_the_path(world, kind):
    launcher = install(world, kind)
    world.env["PATH"] = f"{launcher.parent}:/usr/bin"
    outcome = await world.python(f"import os; os.execvp('{launcher.name}', ['x'])")
    assert outcome.out == "ran", outcome.err


@pytest.mark.parametrize(("kind", "variable"), [("jdk", "JAVA_HOME"), ("dotnet", "DOTNET_ROOT")])
async def test_a_runtime_that_only_a_variable_names(world, kind, variable):
    install(world, kind)
    root, launcher, *_ = LAYOUTS[kind]
    world.env[variable] = str(world.user / root)
    outcome = await world.python(f"import os; os.execv(os.environ['{variable}'] + '/{launcher}', ['x'])")
    assert outcome.out == "ran", outcome.err


async def test_java_reads_its_class_path_and_what_a_manifest_adds(world):
    java = world.file("bin/java", "#!/bin/sh", 0o755)
    code = {
        "app/deps/a.jar",
        "libs/b.jar",
        "target/classes/app.properties",
        "plain/p/Main.class",
        "agent.jar",
    }
    for name in (*code, "app/keys.txt", "libs/.env", "plain/notes.txt", "app/other.jar"):
        world.file(name)
    with zipfile.ZipFile(world.user / "app/app.jar", "w") as jar:
        jar.writestr("META-INF/MANIFEST.MF", "Class-Path: keys.txt de\r\n ps/a.jar\r\n")
    path = ":".join(
        f"{world.user}/{name}" for name in ("app/app.jar", "libs/*", "target/classes", "plain", "")
    )
    found = await readable(
        world, java, f"-javaagent:{world.user}/agent.jar=x", f"--class-path={path}", "Main"
    )
    assert found == {"bin/java", "app/app.jar", *code}


async def test_a_dotnet_application_brings_its_assemblies_but_not_its_settings(world):
    dotnet, host = world.file("bin/dotnet", "#!/bin/sh", 0o755), world.file("app/a", "\x7fELF", 0o755)
    code = {"app/a.dll", "app/a.deps.json", "app/a.runtimeconfig.json", "app/runtimes/linux-x64/native/e.so"}
    for name in (*code, "app/appsettings.json"):
        world.file(name)
    assert await readable(world, dotnet, world.user / "app/a.dll") == {"bin/dotnet", *code}
    assert await readable(world, host) == {"app/a", *code}


async def test_go_run_reads_the_sources_of_its_module(world):
    go = world.file("bin/go", "#!/bin/sh", 0o755)
    code = {"m/go.mod", "m/go.sum", "m/cmd/server/main.go", "m/internal/x.go"}
    for name in (*code, "m/.env", "m/config.yaml"):
        world.file(name)
    assert await readable(world, go, "-C", world.user / "m", "run", "./cmd/server") == {"bin/go", *code}
    assert await readable(world, go, "run", "example.com/x@latest", world.user / "m") == {"bin/go"}


async def test_planted_links_lead_to_no_code_of_the_users(world):
    java, go = (world.file(f"bin/{name}", "#!/bin/sh", 0o755) for name in ("java", "go"))
    for name in ("own/classes/A.class", "own/a.jar", "own/go.mod", "own/lib/a.so", "own/share/data"):
        world.file(name)
    world.file("own/bin/tool", "\x7fELF", 0o755)
    (link := world.project / "link").symlink_to(world.user / "own")
    world.env |= {"PATH": f"{link}/bin:/usr/bin", "JAVA_HOME": str(link)}
    for argv in ([java, "-cp", f"{link}/classes:{link}/*"], [go, "run", link], [link / "bin/tool"]):
        found = await readable(world, *argv, sandbox=Sandbox(write=(world.project,)))
        assert not [name for name in found if name.startswith("own/")]
