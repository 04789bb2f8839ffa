"""Taking the literal tokens and passwords out of an entry, and leaving `${secret:…}` in their place."""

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
_ISSUED = re.compile(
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
class Credentials:
    """The secrets of one server. Each is named `<id>.<what>`, and never as one in `taken` is."""

    id: str
    taken: Collection[str]
    env: Mapping[str, str] = field(repr=False)
    values: dict[str, str] = field(default_factory=dict, repr=False)
    asked: dict[str, str] = field(default_factory=dict)
    """The vault's name for each value that the client asks its user for."""
    notes: list[str] = field(default_factory=list)
    holds: Callable[[str, str], bool] = lambda name, value: False
    """Whether a taken name has this very value, and so will do."""

    def keep_names(self, entry: Json) -> None:
        """For an entry that the operator typed, whose `${secret:…}` name secrets of the vault."""
        self.asked |= {name: name for name in re.findall(r"\$\{secret:([^{}]*)\}", to_text(entry))}

    def take_from(self, entry: Json) -> Json:
        entry = dict(entry)
        if "url" in entry:
            entry["url"] = self._url(self._own(entry["url"]))
        for key in sorted(entry.keys() & {"command", "cwd"}):
            entry[key] = self._own(entry[key])
        if "args" in entry:
            args = [self._own(arg) for arg in entry["args"]]
            entry["args"] = [self._argument(*pair) for pair in zip(["", *args], args, strict=False)]
        for key in ("env", "headers", "oauth"):
            if key in entry:
                entry[key] = {
                    name: self._named(name, self._own(value)) if isinstance(value, str) else value
                    for name, value in entry[key].items()
                }
        return entry

    def _own(self, template: str) -> str:
        """Give inputs names of this server's, and take tokens out of variables' defaults."""

        def rewrite(match: re.Match[str]) -> str:
            variable = next(variables(match[0]), Variable("project"))
            if variable.kind == "secret":
                if variable.name not in self.asked:
                    self.asked[variable.name] = self._fresh(variable.name)
                return f"${{secret:{self.asked[variable.name]}}}"
            default = variable.default or ""
            if Credentials(self.id, (), {})._named(variable.name, default) == default:
                return match[0]
            # A default cannot name a secret, so whichever of the two counts today is kept.
            is_set = self.env.get(variable.name)
            return f"${{env:{variable.name}}}" if is_set else self._named(variable.name, default)

        return re.sub(r"\$\$?\{[^{}]*\}", rewrite, template)

    def _argument(self, before: str, arg: str) -> str:
        if match := re.fullmatch(r"([\w-]+)(=|: *(?!//))(.+)", arg, re.DOTALL):
            is_setting = match[2] == "=" or before in ("--header", "--headers", "-H")
            if is_setting and (match[1].startswith("-") or before.startswith("-") or " " not in match[3]):
                return match[1] + match[2] + self._named(match[1], match[3])
        if re.fullmatch(r"--?[\w-]+", before) and not arg.startswith("-"):
            return self._named(before, arg)
        return self._inside(arg)

    def _named(self, name: str, value: str) -> str:
        if (
            holds_a_secret(name)
            and not SETTING.fullmatch(value)
            and (kept := self._keep(name, value)) != value
        ):
            return kept
        if RANDOM.fullmatch(value) and not ABOUT_A_SECRET.search(name):
            return self._keep(name, value)
        return self._inside(value)

    def _url(self, url: str) -> str:
        """The host encodes a secret as it fills it into a URL, so these are stored decoded."""

        def segment(match: re.Match[str]) -> str:
            is_key = RANDOM.fullmatch(match[0]) or _UUID.fullmatch(match[0])
            return self._keep("url", match[0]) if is_key else match[0]

        url = re.sub(
            r"(?<=://)[^/:@$\s]+(?=@)", lambda match: self._keep("user", match[0], encoded=True), url
        )
        return re.sub(r"(?<=[^/]/)[\w=-]+(?=[/?]|$)", segment, self._inside(url, encoded=True))

    def _inside(self, text: str, *, encoded: bool = False) -> str:
        def userinfo(match: re.Match[str]) -> str:
            user, password = match.group("user", "password")
            return f"{user}:{self._keep('password', password, encoded=encoded)}"

        def setting(match: re.Match[str]) -> str:
            name, value = match.group("name", "value")
            if not holds_a_secret(name) or SETTING.fullmatch(value):
                return match[0]
            before, after = match.start("value") - match.start(), match.end("value") - match.start()
            return match[0][:before] + self._keep(name, value, encoded=encoded) + match[0][after:]

        text = _USERINFO.sub(userinfo, text)
        for pattern in _INNER:
            text = pattern.sub(setting, text)
        return _ISSUED.sub(lambda match: self._keep("token", match[0]), text)

    def _keep(self, what: str, template: str, *, encoded: bool = False) -> str:
        """The template's text as a secret, unless it is a variable or a placeholder."""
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
        name = next((name for name, held in self.values.items() if held == value), None) or self._fresh(
            what, value
        )
        self.values[name] = value
        return f"{scheme}${{secret:{name}}}"

    def _fresh(self, what: str, value: str | None = None) -> str:
        base = f"{self.id}.{re.sub(r'[^A-Za-z0-9_.]+', '-', what).strip('-')[:100]}"
        names = (base if number == 1 else f"{base}-{number}" for number in count(1))
        unused = (name for name in names if name not in {*self.values, *self.asked.values()})
        return next(name for name in unused if name not in self.taken or (value and self.holds(name, value)))
