"""Builds a config entry from a `server.json`. The program is always our choice: npx, uvx or docker."""

import re
from collections.abc import Iterator, Sequence

from keelson_mcp.contract.json import Json
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.features.servers.mcp_registry.inputs import Inputs
from keelson_mcp.features.servers.mcp_registry.server_json import Input, Package, ServerJson, Transport
from keelson_mcp.settings.variables import literal, variables
from keelson_mcp.system.proxies import is_loopback

_IDENTIFIERS = {
    "npm": r"(@[\w.-]+/)?\w[\w.-]*",
    "pypi": r"\w[\w.-]*",
    "oci": r"\w[\w./:@-]*",
}
_INDEX = r"(https?://\w[\w.:-]*(/[\w./@%~-]*)?)?"
_VERSION = r"(\w[\w.+!-]*)?"
_REMOTE_TRANSPORTS = ("streamable-http", "sse")
_READ_BY_DOCKER = re.compile(r"(DOCKER|LD|DYLD|XDG|SSL_CERT|SSH)_\w*|PATH|HOME|\w*_PROXY", re.I)


def choose(server: ServerJson, via: str | None) -> Package | Transport:
    """The first package that can run here, else a remote address. `via` is one of the server's `kinds`."""
    packages = [each for each in server.packages if via in (None, each.registry_type)]
    remotes = [each for each in server.remotes if via in (None, "remote") and each.type in _REMOTE_TRANSPORTS]
    remotes.sort(key=lambda each: _REMOTE_TRANSPORTS.index(each.type))
    usable: list[Package | Transport] = [*(each for each in packages if not _obstacle(each)), *remotes]
    if usable:
        return usable[0]
    reasons = [f"Its {each.registry_type} package {_obstacle(each)}." for each in packages]
    published = f"It is published as: {', '.join(server.kinds) or 'nothing that runs'}."
    message = " ".join([f"{server.name} cannot be added.", *(reasons or [published])])
    raise Refusal("cannot_work", message, "Install it yourself, then use `keelson-mcp add ID`.")


def _obstacle(package: Package) -> str:
    kind, index = package.registry_type, package.registry_base_url
    if kind not in _IDENTIFIERS:
        return "is of a kind that the host does not install"
    if package.transport.type != "stdio":
        return "listens on a port, and the host starts only stdio servers"
    if not (re.fullmatch(_IDENTIFIERS[kind], package.identifier) and re.fullmatch(_VERSION, package.version)):
        return "has no valid name and version"
    if package.file_sha256:
        return "has a file hash, which the host cannot check"
    if kind != "oci" and not re.fullmatch(_INDEX, index):
        return "has no valid address for its index"
    if kind != "oci" and index.startswith("http:") and not is_loopback(index):
        return f"is in an index without https, {index}"
    if kind == "oci" and any(
        _READ_BY_DOCKER.fullmatch(each.name) and _may_be_secret(each)
        for each in package.environment_variables
    ):
        return "has a secret variable that docker itself would read"
    return ""


def _host(url: str) -> str:
    return url.partition("://")[2].partition("/")[0].lower()


def _may_be_secret(input: Input) -> bool:
    return input.is_secret or any(each.is_secret for each in input.variables.values())


def build(source: Package | Transport, inputs: Inputs, *, is_official: bool) -> Json:
    """The official registry lists only packages of the public indexes, so the user's mirrors can serve them.

    Any other registry's package is fetched from the index that it states. In the default index, the same
    name may belong to a stranger.
    """
    entry = _local(source, inputs, is_official) if isinstance(source, Package) else _remote(source, inputs)
    return {key: value for key, value in entry.items() if value}


def _remote(remote: Transport, inputs: Inputs) -> Json:
    url = Input(value=remote.url, variables=remote.variables, is_required=True)
    return {
        "url": inputs.template("url", url),
        "transport": "sse" if remote.type == "sse" else None,
        "headers": _named(remote.headers, inputs),
    }


def _local(package: Package, inputs: Inputs, is_official: bool) -> Json:
    options, env = [*_words(package.runtime_arguments, inputs)], _named(package.environment_variables, inputs)
    name, version = package.identifier, package.version
    if package.registry_type == "oci":
        # Only the user's own references pass through docker's environment, where `ps` does not show them.
        passed = {
            key: value
            for key, value in env.items()
            if any(variables(value)) and not _READ_BY_DOCKER.fullmatch(key)
        }
        flags = [
            word for key in env for word in ("-e", literal(key) + ("" if key in passed else f"={env[key]}"))
        ]
        words, env = ["docker", "run", "-i", "--rm", *options, *flags, _image(package)], passed
    else:
        runner = ["npx", "-y"] if package.registry_type == "npm" else ["uvx"]
        index = [] if is_official else _index_options(package)
        words = [*runner, *index, *options, f"{name}@{version}" if version else name]
    return {"command": words[0], "args": [*words[1:], *_words(package.package_arguments, inputs)], "env": env}


def _index_options(package: Package) -> list[str]:
    if not (url := package.registry_base_url.rstrip("/")):
        return []
    if package.registry_type == "npm":
        return ["--registry", url]
    return ["--default-index", url if url.endswith("simple") else f"{url}/simple"]


def _image(package: Package) -> str:
    """Older records give the registry and the tag apart from the name."""
    image, host = package.identifier, _host(package.registry_base_url)
    if package.version and ":" not in image.rpartition("/")[2]:
        image = f"{image}:{package.version}"
    return (
        f"{host}/{image}" if re.fullmatch(r"\w[\w.:-]*", host) and not image.startswith(f"{host}/") else image
    )


def _named(declared: Sequence[Input], inputs: Inputs) -> dict[str, str]:
    values = {each.name: inputs.template(each.name, each) for each in declared}
    return {name: value for name, value in values.items() if value is not None}


def _words(arguments: Sequence[Input], inputs: Inputs) -> Iterator[str]:
    for number, argument in enumerate(arguments, 1):
        flag = [literal(argument.name)] if argument.type == "named" else []
        name = argument.value_hint or argument.name.lstrip("-") or f"argument{number}"
        if flag and argument.model_fields_set <= {"type", "name", "is_required"} and name not in inputs.given:
            yield from flag  # Nothing describes a value, so it takes none.
        elif (value := inputs.template(name, argument)) is not None:
            yield from [*flag, value] if value or not flag else flag
