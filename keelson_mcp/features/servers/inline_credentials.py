"""Finds values that look like credentials in a server's or a workflow's config, outside the vault."""

import re
from collections.abc import Iterable, Iterator, Mapping

from keelson_mcp.settings.servers import ServerEntry
from keelson_mcp.settings.variables import Variable, fill, variables

MIN_LENGTH = 8
_NAME = re.compile(
    r"TOKEN|SECRET|PASSWORD|PASSWD|CREDENTIAL|AUTHORIZATION|COOKIE|(?:^|[_-]|API)KEY$|_PAT$", re.I
)
SETTING = re.compile(r"true|false|yes|no|on|off|none|null|\d{1,3}|(?:~|\.{1,2})?/[\w .@/-]*|[A-Z]:\\.*", re.I)
_ALSO_SECRET = re.compile(r"(?:^|[_-])(?:PASS|PWD|PASSPHRASE|PAT|AUTH|BEARER|JWT|SIG)$|(?-i:[a-z]Key)$", re.I)
ABOUT_A_SECRET = re.compile(
    r"[_-](?:FILE|PATH|DIR|URL|URI|ENDPOINT|NAME|ID|TYPE|MODE|ENV|VAR|HEADER|LIMIT|STORE|REGION)$"
    r"|TOKENIZER|MAX_\w*TOKENS|(?:PROJECT|SPACE|PUBLIC|SORT|PARTITION|PRIMARY)[_-]?KEY$|^-*no-",
    re.I,
)
RANDOM = re.compile(r"(?=.*\d)(?=.*[a-z])(?=.*[A-Z])[A-Za-z0-9]{24,}={0,2}|[0-9a-f]{32,}")
SCHEME = re.compile(r"(?:Bearer|Basic|Token|ApiKey|Bot) +", re.I)
_INNER = re.compile(r"""(?<![\w-])([\w-]++)=([^\s&;#"']+)""")
_URL_PASSWORD = re.compile(r"://[^/:@\s]*:([^/@\s]+)@")


def names_a_credential(name: str) -> bool:
    """For a variable, a header or a flag."""
    return _NAME.search(name) is not None


def holds_a_secret(name: str) -> bool:
    """False for names such as `TOKEN_FILE` or `MAX_TOKENS`, whose value is not the secret."""
    return bool(names_a_credential(name) or _ALSO_SECRET.search(name)) and not ABOUT_A_SECRET.search(name)


def suspects(entry: ServerEntry, env: Mapping[str, str]) -> Iterator[str]:
    flags = [
        (flag, value) for flag, value in zip(entry.args, entry.args[1:], strict=False) if flag.startswith("-")
    ]
    settings = [(name, value) for name, _, value in (arg.partition("=") for arg in entry.args)]
    unnamed = [("", template) for template in entry.templates()]
    return suspects_among((*entry.env.items(), *entry.headers.items(), *flags, *settings, *unnamed), env)


def suspects_among(templates: Iterable[tuple[str, str]], env: Mapping[str, str]) -> Iterator[str]:
    """Each template comes with the name of the variable, header or flag that it fills."""

    def of(variable: Variable) -> str:
        return (env.get(variable.name) or variable.default or "") if variable.kind == "env" else ""

    for name, template in templates:
        text = fill(template, of)
        passed = [(variable.name, of(variable)) for variable in variables(template) if variable.kind == "env"]
        yield from _URL_PASSWORD.findall(text)
        yield from (value for name, value in passed if _is_random(name, value))
        for what, value in ((name, text), *passed, *_INNER.findall(text)):
            secret = value[match.end() :] if (match := SCHEME.match(value)) else value
            # A path only locates a credential, and masking it would hide the cause of an error.
            if holds_a_secret(what) and secret and not (SETTING.fullmatch(secret) or secret[:2] == "--"):
                yield secret


def _is_random(name: str, value: str) -> bool:
    """A commit's hash is as random, but has no capital."""
    return bool(RANDOM.fullmatch(value)) and not value.islower() and not ABOUT_A_SECRET.search(name)
