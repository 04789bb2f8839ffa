"""The few variables and package settings that a child inherits from its caller. Tokens are never included."""

import os
import re
import tomllib
from collections.abc import Iterator, Mapping
from pathlib import Path

from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.guardian.launch import Launch
from keelson_mcp.system.file_reads import read_regular
from keelson_mcp.system.proxies import PROXY_VARIABLES

_CERTIFICATES = """
    SSL_CERT_FILE SSL_CERT_DIR NODE_EXTRA_CA_CERTS REQUESTS_CA_BUNDLE CURL_CA_BUNDLE GIT_SSL_CAINFO
    PIP_CERT npm_config_cafile
"""
_PLAIN = """
    LANG LANGUAGE TZ USER LOGNAME
    EMAIL GIT_AUTHOR_NAME GIT_AUTHOR_EMAIL GIT_COMMITTER_NAME GIT_COMMITTER_EMAIL
    NO_PROXY no_proxy NODE_USE_ENV_PROXY UV_NATIVE_TLS UV_SYSTEM_CERTS
"""
_ADDRESSES = """
    COREPACK_NPM_REGISTRY
    PIP_INDEX_URL PIP_EXTRA_INDEX_URL UV_DEFAULT_INDEX UV_INDEX UV_INDEX_URL UV_EXTRA_INDEX_URL
"""
_DESKTOP = """
    DISPLAY WAYLAND_DISPLAY XAUTHORITY DBUS_SESSION_BUS_ADDRESS BROWSER DESKTOP_SESSION SSH_AUTH_SOCK
    PULSE_SERVER WSL_DISTRO_NAME WSL_INTEROP TMPDIR SHELL TERM
    DOCKER_HOST DOCKER_CONTEXT DOCKER_CONFIG DOCKER_CERT_PATH DOCKER_TLS_VERIFY
    CONTAINER_HOST CONTAINER_CONNECTION
"""
_HOME_FOLDERS = ("XDG_CONFIG_HOME", "XDG_DATA_HOME", "XDG_STATE_HOME")
_CACHES = {
    "XDG_CACHE_HOME": ".cache",
    "npm_config_cache": ".npm",
    "npm_config_devdir": ".cache/node-gyp",
    "UV_TOOL_DIR": ".cache/uv-tools",
    "BUN_INSTALL_CACHE_DIR": ".cache/bun",
    "npm_config_store_dir": ".cache/pnpm-store",
    "pnpm_config_store_dir": ".cache/pnpm-store",
    "GOPATH": "go",
    "TEST_TELEMETRY_DIR": ".cache/go-telemetry",  # The only way to move Go's counters out of ~/.config.
    "DOTNET_CLI_HOME": ".cache/dotnet",
    "DOTNET_BUNDLE_EXTRACT_BASE_DIR": ".cache/dotnet/bundles",
    "KUBECACHEDIR": ".cache/kube",
    "CHROME_CONFIG_HOME": ".cache/chrome",  # Its crash reports, which would lie beside the user's logins.
}
"""Where each cache goes in the private home."""
_BROWSERS = {"PLAYWRIGHT_BROWSERS_PATH": "ms-playwright", "PUPPETEER_CACHE_DIR": "puppeteer"}
"""Caches that hold programs, which are not downloaded again at run time."""
_NPM_KEY = re.compile(r"(@[\w.-]+:)?registry|proxy|https[-_]proxy|noproxy|cafile|strict[-_]ssl")
_LOGIN = re.compile(r"(^|(?<=\s)|(?<=//))[^/\s]*@")
_SYSTEM_UV = Path("/etc/uv/uv.toml")


def inherited(caller: Mapping[str, str]) -> dict[str, str]:
    plain, addresses = {*_PLAIN.split(), *_CERTIFICATES.split()}, (*PROXY_VARIABLES, *_ADDRESSES.split())
    env = {name: value for name, value in caller.items() if name in plain or name.startswith("LC_")}
    env |= {name: without_login(caller[name]) for name in addresses if name in caller}
    for name, value in caller.items():
        if name.lower().startswith("npm_config_"):
            env |= _npm_variable(name.lower().removeprefix("npm_config_"), value)
    return {"LANG": "C.UTF-8"} | env


def desktop(caller: Mapping[str, str]) -> dict[str, str]:
    """What an unconfined child needs to open a window, or to reach the user's session and containers."""
    names = _DESKTOP.split()
    return {name: value for name, value in caller.items() if name in names or name.startswith("XDG_")}


def home_variables(launch: Launch, private: str) -> dict[str, str]:
    """Variables that keep a child's data in the usual places, and put its caches in its private home."""
    if not launch.real_home:
        return {"HOME": private}
    env = {name: launch.caller_env[name] for name in (*_HOME_FOLDERS, "SHELL") if name in launch.caller_env}
    caches = {name: f"{private}/{folder}" for name, folder in _CACHES.items()}
    return env | caches | {"HOME": str(launch.user_home)}


def browser_folders(launch: Launch, private: str) -> dict[str, str]:
    """Maps each variable to the browsers that came with the package, or else those that the user fetched."""
    caller = launch.caller_env
    return {
        variable: folder
        for variable, name in (_BROWSERS.items() if launch.real_home else ())
        for folder in (f"{launch.user_cache}/{name}", f"{private}/.cache/{name}", caller.get(variable, ""))
        if os.path.isabs(folder) and os.path.isdir(folder)
    }


def registry_files(launch: Launch) -> list[Path]:
    """The files that `registry_settings` replaces with variables."""
    return [*_npm_files(launch), *_uv_files(launch)]


def _npm_files(launch: Launch) -> tuple[Path, Path]:
    return Path("/etc/npmrc"), launch.user_home / ".npmrc"


def _uv_files(launch: Launch) -> tuple[Path, Path]:
    return _SYSTEM_UV, launch.user_config / "uv/uv.toml"


def without_login(addresses: str) -> str:
    return _LOGIN.sub("", addresses)


def certificate_paths(env: Mapping[str, str]) -> list[str]:
    named = (path for name in _CERTIFICATES.split() for path in env.get(name, "").split(":"))
    return [path for path in dict.fromkeys(named) if os.path.isabs(path)]


def registry_settings(launch: Launch) -> dict[str, str]:
    """Where npm and uv fetch from, as variables, since the files that say so also hold tokens.

    Without these, a private package's name would be looked up in the public registry.
    """
    env: dict[str, str] = {}
    for npmrc in _npm_files(launch):
        for line in _text(npmrc).splitlines():
            key, _, value = (part.strip() for part in line.partition("="))
            value = re.split(r"\s[;#]", value)[0].strip().strip("\"'")
            env |= _npm_variable(key, re.sub(r"^~(?=/)", lambda _: str(launch.user_home), value))
    for config in _uv_files(launch):
        env |= {name: without_login(value) for name, value in _uv_variables(config) if value}
    if os.path.exists(_SYSTEM_UV):
        env["UV_NO_SYSTEM_CONFIG"] = "1"
    if "UV_INDEX_URL" in launch.caller_env or "UV_INDEX_URL" in launch.env:
        env.pop("UV_DEFAULT_INDEX", None)  # A file must not override the older variable.
    return env


def _npm_variable(key: str, value: str) -> dict[str, str]:
    if not _NPM_KEY.fullmatch(key):
        return {}
    name = key if key.startswith("@") else key.replace("-", "_")
    return {f"npm_config_{name}": value if key == "cafile" else without_login(value)}


def _uv_variables(config: Path) -> Iterator[tuple[str, str]]:
    try:
        settings = tomllib.loads(_text(config))
        indexes = [index for index in settings.get("index", []) if not index.get("explicit")]
        default = next((index["url"] for index in indexes if index.get("default")), None)
        yield "UV_DEFAULT_INDEX", str(default or settings.get("index-url", ""))
        yield "UV_INDEX", " ".join(index["url"] for index in indexes if not index.get("default"))
        yield "UV_EXTRA_INDEX_URL", " ".join(settings.get("extra-index-url", []))
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise Refusal(
            "bad_uv_config", f"{config} does not say clearly which index to use: {error!r}.", "Correct it."
        ) from error
    for key, name in (("native-tls", "UV_NATIVE_TLS"), ("system-certs", "UV_SYSTEM_CERTS")):
        yield name, "1" if settings.get(key) else ""


def _text(path: Path) -> str:
    return read_regular(path).decode("utf-8-sig", "replace")
