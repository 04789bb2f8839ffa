"""`tools` and `call`: list and call the tools that an agent in this folder has."""

import sys
from fnmatch import fnmatchcase
from typing import Annotated

import typer

from keelson_mcp.cli.host_client import HostClient
from keelson_mcp.cli.output import as_json, emit, note, table
from keelson_mcp.contract.json import Json, decode, to_text
from keelson_mcp.contract.refusal import Refusal


def tools(
    pattern: Annotated[str, typer.Argument(help="Part of a name; * and ? are wildcards.")] = "",
) -> None:
    """List the tools that an agent in this folder can call."""
    with HostClient() as host:
        _warn_of_config_error(host)
        found = [tool for tool in host.tools() if fnmatchcase(tool["name"].lower(), f"*{pattern.lower()}*")]
    rows = [(tool["name"], _summary(tool)) for tool in found]
    empty = f"No tool matches {pattern!r}. `keelson-mcp status` shows each server's state."
    emit(found, lambda: table(["tool", "description"], rows, empty))


def call(
    name: Annotated[str, typer.Argument(help="The tool's full name, mcp__<id>__<tool>.")],
    args: Annotated[str, typer.Option(metavar="JSON", help="A JSON object, @FILE, or - for stdin.")] = "{}",
) -> None:
    """Call a tool the same way that an agent does."""
    arguments = _arguments(args)
    with HostClient() as host:
        _warn_of_config_error(host)
        result = host.call(name, arguments)
    if result.get("isError"):
        raise Refusal("tool_failed", _result_text(result) or f"{name} failed, and gave no reason.")
    emit(result, _result_text(result).removesuffix("\n"))


def _warn_of_config_error(host: HostClient) -> None:
    """Warn if the config does not load. Only its deny and ask rules are then in effect."""
    if error := host.request("config_error")["error"]:
        note(f"warning: The last good config is in use. {error}")


def _summary(tool: Json) -> str:
    return str(tool.get("description") or "").strip().partition("\n")[0]


def _arguments(option: str) -> Json:
    example = """Give an object, such as --args '{"path": "README.md"}'."""
    try:
        value = decode(_read(option) if option == "-" or option.startswith("@") else option)
    except OSError as error:
        raise Refusal("bad_arguments", f"--args {option} cannot be read: {error.strerror}.") from None
    except RecursionError:
        raise Refusal("bad_arguments", "--args is nested too deeply.", "Flatten it.") from None
    except ValueError as error:
        raise Refusal("bad_arguments", f"--args is not JSON in UTF-8: {error}.", example) from None
    if not isinstance(value, dict):
        raise Refusal("bad_arguments", "--args is JSON, but not an object.", example)
    return value


def _read(option: str) -> str:
    from keelson_mcp.contract.tool import MAX_MESSAGE_BYTES

    with open(sys.stdin.fileno() if option == "-" else option[1:], "rb", closefd=option != "-") as source:
        data = source.read(MAX_MESSAGE_BYTES + 1)
    if len(data) > MAX_MESSAGE_BYTES:
        message = f"--args is over the limit of {MAX_MESSAGE_BYTES >> 20} MiB."
        raise Refusal("bad_arguments", message, "Give the tool a file's path instead.")
    return data.decode("utf-8-sig")


def _result_text(result: Json) -> str:
    """Format a result as text. Other content gets a placeholder, so that nothing is dropped silently."""
    parts = [_part_text(part) for part in result.get("content", ())]
    if not parts and "structuredContent" in result:
        return to_text(result["structuredContent"], indent=2)
    return "\n".join(parts)


def _part_text(part: Json) -> str:
    body = part.get("resource", part)
    if "text" in body:
        return str(body["text"])
    about = " ".join(str(fact) for fact in (part.get("type"), body.get("mimeType"), body.get("uri")) if fact)
    return f"[{about}]" if as_json.get() else f"[{about}; --json prints it in full]"
