"""Moves the literal tokens and passwords out of an entry, and puts `${secret:…}` in their place."""

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from itertools import count
from urllib.parse import unquote

from keelson_mcp.contract.json import Json, to_text
from keelson_mcp.features.servers.inline_credentials import (
    ABOUT_A_SECRET,
    RANDOM,
    SCHEME,
    SETTING,
    holds_a_secret,
)
from keelson_mcp.settings.variables import Variable, fill, variables

_PLACEHOLDER = re.compile(
    r"<.*>|\[.*\]|\{.*\}|%\w+%|\$\{.*\}|(?-i:\$[A-Z_][A-Z0-9_]*)|.*(?:x{5}|\*{3}|\.{3}|…).*|x+|todo|redacted"
    r"|(?:.*[\W_])?(?:your|insert|replace|change[\W_]?me|placeholder)(?:[\W_][a-z\W_]*)?|[a-z\W_]*[\W_]here"
    r"|(?-i:[A-Z_]*(?:TOKEN|KEY|SECRET|PASSWORD))",
    re.I,
)
_KNOWN_TOKEN = re.compile(
    r"(?<![\w-])(?:gh[pousr]_|github_pat_|glpat-|sk-|[sr]k_(?:live|test)_|xox[a-z]-|AIza|ntn_|hf_|sbp_|figd_"
    r"|lin_api_|tvly-|pplx-|ctx7sk-|sntry[su]_|eyJ)(?=[\w.-]{0,200}[0-9A-Z])[\w.-]{16,}"
)
_UUID = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_USERINFO = re.compile(r"(?<=://)(?P<user>(?:\$\{[^{}]*\}|[^/:@\s])*+):(?P<password>[^/\s]+)(?=@)")
# Settings inside one value: a query, a connection string, a shell line, or JSON.
_INNER = (
    re.compile(r"""(?<![\w-])(?P<name>[\w-]++)\\?"\s*:\s*\\?"(?P<value>[^"\\]+)"""),
    re.compile(r"""(?<![\w-])(?P<name>[\w-]++)=(?P<q>["'])(?P<value>.+?)(?P=q)"""),
    re.compile(r"""(?<![\w-])(?P<name>[\w-]++)=(?P<value>[^\s&;#"']+)"""),
    re.compile(r"""(?<!\S)(?P<name>--[\w-]++) +["']?(?P<value>[^\s"'-][^\s"']*)"""),
    re.compile(r"""(?P<name>Bearer) +(?P<value>[^\s"'\\]+)"""),
)


@dataclass
class SecretExtractor:
    """Extracts one server's secrets. Each is named `<id>.<what>`, avoiding the names in `taken`."""

    id: str
    taken: Collection[str]
    env: Mapping[str, str] = field(repr=False)
    values: dict[str, str] = field(default_factory=dict, repr=False)
    asked: dict[str, str] = field(default_factory=dict)
    """The vault's name for each value that the client asks its user for."""
    notes: list[str] = field(default_factory=list)
    holds: Callable[[str, str], bool] = lambda name, value: False
    """Whether a taken name already has this value, and so can be reused."""

    def keep_names(self, entry: Json) -> None:
        """Leave the entry's `${secret:…}` names unchanged. The operator typed them to name vault secrets."""
        self.asked |= {name: name for name in re.findall(r"\$\{secret:([^{}]*)\}", to_text(entry))}

    def extract(self, entry: Json) -> Json:
        entry = dict(entry)
        if "url" in entry:
            entry["url"] = self._from_url(self._rewrite_variables(entry["url"]))
        for key in sorted(entry.keys() & {"command", "cwd"}):
            entry[key] = self._rewrite_variables(entry[key])
        if "headers_helper" in entry:
            entry["headers_helper"] = self._from_text(entry["headers_helper"], is_code=True)
        if "args" in entry:
            args = [self._rewrite_variables(arg) for arg in entry["args"]]
            entry["args"] = [self._from_argument(*pair) for pair in zip(["", *args], args, strict=False)]
        for key in ("env", "headers", "oauth"):
            if key in entry:
                entry[key] = {
                    name: self._from_setting(name, self._rewrite_variables(value))
                    if isinstance(value, str)
                    else value
                    for name, value in entry[key].items()
                }
        return entry

    def _rewrite_variables(self, template: str) -> str:
        """Rename the client's inputs after this server, and extract tokens from variables' defaults."""

        def rewrite(match: re.Match[str]) -> str:
            variable = next(variables(match[0]), Variable("project"))
            if variable.kind == "secret":
                if variable.name not in self.asked:
                    self.asked[variable.name] = self._new_name(variable.name)
                return f"${{secret:{self.asked[variable.name]}}}"
            default = variable.default or ""
            if SecretExtractor(self.id, (), {})._from_setting(variable.name, default) == default:
                return match[0]
            # A default cannot name a secret, so keep whichever of the two is in effect now.
            is_set = self.env.get(variable.name)
            return f"${{env:{variable.name}}}" if is_set else self._from_setting(variable.name, default)

        return re.sub(r"\$\$?\{[^{}]*\}", rewrite, template)

    def _from_argument(self, before: str, arg: str) -> str:
        if match := re.fullmatch(r"([\w-]+)(=|: *(?!//))(.+)", arg, re.DOTALL):
            is_setting = match[2] == "=" or before in ("--header", "--headers", "-H")
            if is_setting and (match[1].startswith("-") or before.startswith("-") or " " not in match[3]):
                return match[1] + match[2] + self._from_setting(match[1], match[3])
        if re.fullmatch(r"--?[\w-]+", before) and not arg.startswith("-"):
            return self._from_setting(before, arg)
        return self._from_text(arg)

    def _from_setting(self, name: str, value: str) -> str:
        looks_secret = holds_a_secret(name) and not SETTING.fullmatch(value)
        if looks_secret and (stored := self._store(name, value)) != value:
            return stored
        if RANDOM.fullmatch(value) and not ABOUT_A_SECRET.search(name):
            return self._store(name, value)
        return self._from_text(value)

    def _from_url(self, url: str) -> str:
        """Extract a URL's secrets. Store them decoded, because the host encodes them when it fills a URL."""

        def segment(match: re.Match[str]) -> str:
            is_key = RANDOM.fullmatch(match[0]) or _UUID.fullmatch(match[0])
            return self._store("url", match[0]) if is_key else match[0]

        url = re.sub(r"(?<=://)[^/:@$\s]+(?=@)", lambda user: self._store("user", user[0], encoded=True), url)
        return re.sub(r"(?<=[^/]/)[\w=-]+(?=[/?]|$)", segment, self._from_text(url, encoded=True))

    def _from_text(self, text: str, *, encoded: bool = False, is_code: bool = False) -> str:
        """In shell code, a value that is computed stays where the user can read it."""

        def is_computed(value: str) -> bool:
            return is_code and not re.fullmatch(r"(?:\w+ )?[\w.~+/=-]+", value)

        def userinfo(match: re.Match[str]) -> str:
            user, password = match.group("user", "password")
            if is_computed(password):
                return match[0]
            return f"{user}:{self._store('password', password, encoded=encoded)}"

        def setting(match: re.Match[str]) -> str:
            name, value = match.group("name", "value")
            if not holds_a_secret(name) or SETTING.fullmatch(value) or is_computed(value):
                return match[0]
            before, after = match.start("value") - match.start(), match.end("value") - match.start()
            return match[0][:before] + self._store(name, value, encoded=encoded) + match[0][after:]

        text = _USERINFO.sub(userinfo, text)
        for pattern in _INNER:
            text = pattern.sub(setting, text)
        return _KNOWN_TOKEN.sub(lambda match: self._store("token", match[0]), text)

    def _store(self, what: str, template: str, *, encoded: bool = False) -> str:
        """Store the text as a secret and return a reference to it. Leave variables and placeholders alone."""
        scheme = match[0] if (match := SCHEME.match(template)) else ""
        rest = template.removeprefix(scheme)
        if not rest.strip() or re.search(r"(?<!\$)\$\{(?:env:|secret:|project\})", rest):
            return template
        value = fill(rest, lambda _: "") if "$${" in rest else rest
        if len(value) < 200 and _PLACEHOLDER.fullmatch(value):
            note = f"{what.lstrip('-')} holds a placeholder. Put a secret in its place, as ${{secret:NAME}}."
            if "$" not in value and note not in self.notes:
                self.notes.append(note)
            return template
        value = unquote(value) if encoded else value
        same = next((name for name, held in self.values.items() if held == value), None)
        name = same or self._new_name(what, value)
        self.values[name] = value
        return f"{scheme}${{secret:{name}}}"

    def _new_name(self, what: str, value: str | None = None) -> str:
        base = f"{self.id}.{re.sub(r'[^A-Za-z0-9_.]+', '-', what).strip('-')[:100]}"
        names = (base if number == 1 else f"{base}-{number}" for number in count(1))
        unused = (name for name in names if name not in {*self.values, *self.asked.values()})
        return next(name for name in unused if name not in self.taken or (value and self.holds(name, value)))
