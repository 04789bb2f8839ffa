"""From clients' files to a plan. Nothing here starts a host."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.features.agents.formats import parsing
from keelson_mcp.features.agents.importing.extract_secrets import SecretExtractor
from keelson_mcp.features.agents.importing.plan import Planner, valid_id
from keelson_mcp.features.agents.importing.read_servers import Discovery
from keelson_mcp.settings.base import check_id
from keelson_mcp.settings.home import Home
from keelson_mcp.settings.variables import fill

URL = "https://mcp.example.test/mcp"
TOKEN = "q7Zt-41vv-Lm20"


class User:
    def __init__(self, root):
        self.home, self.project = root / "user", root / "app"
        self.home.mkdir()
        self.project.mkdir()
        self.keelson = Home.at(root / "keelson")
        self.env = {
            "HOME": str(self.home),
            "PATH": "/usr/bin:/bin",
            "XDG_CONFIG_HOME": str(self.home / "xdg"),
        }

    def save(self, name, content):
        path = self.home / name[2:] if name.startswith("~/") else self.project / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content if isinstance(content, str) else json.dumps(content))
        return path

    def plan(self, file=None):
        self.discovery = Discovery(self.env, self.project)
        self.discovery.file(file) if file else self.discovery.everywhere()
        return {
            step.id: step for step in Planner(self.keelson, self.env, self.project).plan(self.discovery.found)
        }

    def entries(self, file=None):
        """Without `agents`, which every entry from a known client has."""
        steps = self.plan(file).items()
        return {id: {key: v for key, v in step.entry.items() if key != "agents"} for id, step in steps}


@pytest.fixture
def user(tmp_path):
    return User(tmp_path.resolve())


def servers(**entries):
    return {"mcpServers": entries}


BODY = f'"a": {{"url": "{URL}"}}'


@pytest.mark.parametrize(
    "text",
    [
        f'\ufeff{{\r\n"mcpServers": {{{BODY},}}, // mine\r\n/* more */}}\r\n',
        f"{{{BODY}}}",
        f"// from a README\n{BODY},",
        f'"mcpServers": {{{BODY}}}',
        f'```json\n{{"mcp": {{"servers": {{{BODY}}}}}}}\n```\n',
        f'{{"name": "a", "url": "{URL}"}}',
        f'# Codex\n[mcp_servers.a]\nurl = "{URL}"',
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(user, text):
    assert user.entries(user.save("snippet", text)) == {"a": {"url": URL}}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (
            f'{{\n/* a\nb */\n// c\n"token": "{TOKEN}"\n"b": 2}}',
            "line 6: it is not valid JSON: Expecting ','",
        ),
        ('{\n"a": "C:\\Users"}', "line 2: it is not valid JSON: Invalid \\escape"),
        ('{\n"a": 1\n"b": 2, // why\n"c": 3\n}', "line 3: it is not valid JSON"),
        ('{"mcpServers": {"a": 1}, "mcpServers": {}}', "'mcpServers' stands twice"),
        ("[mcp_servers.a]\nurl = x", "line 2"),
        ("[" * 100_000, "is not valid"),
        ('{"command": "x"}', "has no name"),
        ("", "no MCP servers"),
    ],
    ids=lambda value: value[:20],
)
def test_a_broken_file_is_refused_with_its_cause(user, text, cause):
    with pytest.raises(Refusal) as refused:
        user.plan(user.save("broken", text))
    assert cause in str(refused.value) and TOKEN not in str(refused.value)


def test_a_file_over_the_limit_is_refused(user, monkeypatch):
    monkeypatch.setattr(parsing, "MAX_BYTES", 10)
    with pytest.raises(Refusal, match="over the limit"):
        user.plan(user.save("big.json", servers(a={"url": URL})))


def test_every_client_is_found_and_one_broken_file_stops_no_other(user):
    user.env |= {"CLAUDE_CONFIG_DIR": str(user.home / "c"), "CODEX_HOME": str(user.home / "x")}
    for name, file in {
        "a": "c/.claude.json",
        "b": ".copilot/mcp-config.json",
        "c": ".cursor/mcp.json",
    }.items():
        user.save(f"~/{file}", {"mcpServers": {name: {"url": f"{URL}/{name}"}}})
    user.save("~/x/config.toml", f'[mcp_servers.d]\nurl = "{URL}/d"')
    user.save("~/xdg/opencode/opencode.jsonc", {"mcp": {"e": {"type": "remote", "url": f"{URL}/e"}}})
    user.save(".vscode/mcp.json", {"servers": {"f": {"type": "http", "url": f"{URL}/sse"}}})
    user.save("~/.gemini/settings.json", "{oops")
    entries = user.entries()
    assert sorted(entries) == list("abcdef")
    assert entries["f"] == {"url": f"{URL}/sse", "transport": "sse", "projects": [str(user.project)]}
    assert [".gemini/settings.json, line 1" in cause for cause in user.discovery.unread] == [True]


@pytest.mark.parametrize(
    ("file", "written", "meant"),
    [
        (".mcp.json", "${A} ${B:-b} $C ${secret:x}", "${env:A} ${env:B:-b} $C $${secret:x}"),
        (
            ".cursor/mcp.json",
            "${env:A} ${workspaceFolder}${/}x ${workspaceFolderBasename}",
            "${env:A} ${project}/x app",
        ),
        (".gemini/settings.json", "$A ${B}", "${env:A} ${env:B}"),
        (".github/mcp.json", "$A $b", "${env:A} $b"),
        ("opencode.json", "{env:A} ${B}", "${env:A} $${B}"),
        ("claude_desktop_config.json", "${A}", "$${A}"),
    ],
)
def test_each_dialect_has_its_own_variables(user, file, written, meant):
    entries = user.entries(user.save(file, servers(a={"url": URL, "headers": {"X": written}})))
    assert entries["a"]["headers"] == {"X": meant}


def test_codex_keys(user):
    user.env["SET"] = "1"
    text = f"""
        [mcp_servers.a]
        command = "cat"
        env_vars = ["SET", {{ name = "UNSET" }}]
        startup_timeout_ms = 2500
        tool_timeout_sec = 90
        enabled_tools = ["x", "y"]
        disabled_tools = ["y"]
        enabled = false
        [mcp_servers.b]
        url = "{URL}"
        bearer_token_env_var = "T"
        env_http_headers = {{ X = "SET" }}
        scopes = ["read"]
    """
    assert user.entries(user.save("~/.codex/config.toml", text)) == {
        "a": {
            "command": "cat",
            "env": {"SET": "${env:SET}", "UNSET": "${env:UNSET:-}"},
            "startup_timeout": 2.5,
            "timeout": 90,
            "enabled": False,
            "tools": ["x", "y"],
            "disabled_tools": ["y"],
        },
        "b": {
            "url": URL,
            "headers": {"X": "${env:SET}", "Authorization": "Bearer ${env:T}"},
            "oauth": {"scopes": ["read"]},
        },
    }


def test_inputs_and_env_files(user):
    user.save(".env", f"API_TOKEN={TOKEN}\nexport MODE='a b'\n")
    env = {"KEY": "${input:key}", "REGION": "${input:region}", "PORT": 80}
    entry = {"command": "cat", "env": env, "envFile": "${workspaceFolder}/.env"}
    inputs = [{"id": "key", "password": True}, {"id": "region", "default": "eu"}]
    step = user.plan(user.save(".vscode/mcp.json", {"servers": {"a": entry}, "inputs": inputs}))["a"]
    assert step.entry["env"] == {
        "API_TOKEN": "${secret:a.API_TOKEN}",
        "MODE": "a b",
        "KEY": "${secret:a.key}",
        "REGION": "eu",
        "PORT": "80",
    }
    assert step.secrets == {"a.API_TOKEN": TOKEN}
    assert step.needs == {"a.key": "keelson-mcp secret set a.key"} and not step.starts


@pytest.mark.parametrize(
    "entry",
    [
        {"command": "cmd", "args": ["/c", "cat", "-u"]},
        {"command": "C:\\Windows\\System32\\cmd.exe", "args": ["/d", "/C", "cat.exe -u"]},
        {"command": "cat -u"},
        {"type": "local", "command": ["cat", "-u"]},
    ],
)
def test_a_command_is_unwrapped(user, entry):
    assert user.entries(user.save("x.json", servers(a=entry))) == {"a": {"command": "cat", "args": ["-u"]}}


def test_no_entry_is_dropped_or_unconfined(user):
    entries = servers(
        box={"command": "docker", "args": ["run", "--privileged", "image"]},
        windows={"command": "cat", "cwd": "C:\\work"},
        faulty={"command": "cat", "args": "-u"},
        socket={"url": "unix:///run/x.sock"},
        own={"command": "/opt/bin/keelson-mcp", "args": ["stdio"]},
        keelson={"url": "http://127.0.0.1:9/api/mcp"},
    )
    steps = user.plan(user.save("x.json", entries))
    assert {id: (s.action, s.entry.get("enabled"), bool(s.problems)) for id, s in steps.items()} == {
        "box": ("add", False, True),
        "windows": ("add", False, True),
        "faulty": ("skip", None, True),
        "socket": ("skip", None, True),
        "own": ("skip", None, False),
        "keelson": ("skip", None, False),
    }
    assert all(step.entry.get("sandbox") is not False for step in steps.values())


@pytest.mark.parametrize(
    ("file", "extra", "other", "content"),
    [
        ("~/.copilot/mcp-config.json", {}, "~/.copilot/settings.json", {"disabledMcpServers": ["a"]}),
        (".mcp.json", {}, ".claude/settings.local.json", {"disabledMcpjsonServers": ["a"]}),
        (".mcp.json", {}, "~/.claude/settings.json", {"deniedMcpServers": [{"serverName": "a"}]}),
        ("~/.gemini/settings.json", {}, "~/.gemini/mcp-server-enablement.json", {"a": {"enabled": False}}),
        (".gemini/settings.json", {}, "~/.gemini/settings.json", {"mcp": {"excluded": ["a"]}}),
        (".gemini/settings.json", {"mcp": {"allowed": ["b"]}}, "unused", {}),
        (
            "~/xdg/opencode/opencode.json",
            {},
            "~/xdg/opencode/opencode.jsonc",
            {"mcp": {"a": {"enabled": False}}},
        ),
    ],
)
def test_a_server_that_is_turned_off_elsewhere_stays_off(user, file, extra, other, content):
    user.save(file, servers(a={"url": URL}) | extra)
    user.save(other, content)
    discovery = Discovery(user.env, user.project)
    discovery.everywhere()
    steps = Planner(user.keelson, user.env, user.project).plan(discovery.found)
    assert [step.entry["enabled"] for step in steps if step.action == "add"] == [False]


def test_claude_codes_local_servers_stay_their_projects(user):
    (other := user.project.with_name("site")).mkdir()
    projects = {
        str(user.project): servers(db={"url": f"{URL}/1"}, same={"url": URL})
        | {"disabledMcpServers": ["all"]},
        str(other): servers(db={"url": f"{URL}/2"}, same={"url": URL}) | {"disabledMcpServers": ["db"]},
    }
    user.save("~/.claude.json", servers(all={"url": f"{URL}/0"}) | {"projects": projects})
    assert user.entries() == {
        "all": {"url": f"{URL}/0", "except_projects": [str(user.project)]},
        "db": {"url": f"{URL}/1", "projects": [str(user.project)]},
        "same": {"url": URL, "projects": [str(user.project), str(other)]},
        "db-site": {"url": f"{URL}/2", "projects": [str(other)], "enabled": False},
    }


CODEX = f'[mcp_servers.a]\nurl = "{URL}"\n'


@pytest.mark.parametrize(
    ("own", "entry", "projects", "off"),
    [
        ("~/.codex/config.toml", CODEX, ".codex/config.toml", "[mcp_servers.a]\nenabled = false"),
        ("~/.codex/config.toml", CODEX, ".codex/config.toml", f"{CODEX}enabled = false"),
        (
            "~/.codex/config.toml",
            CODEX,
            ".codex/config.toml",
            f'{CODEX[:-2]}/2"\nenabled = false\nenabled_tools = []',
        ),
        ("~/.codex/config.toml", CODEX, ".cursor/mcp.json", servers(a={"url": URL, "disabled": True})),
        (
            "~/xdg/opencode/opencode.json",
            {"mcp": {"a": {"url": URL}}},
            "opencode.json",
            {"mcp": {"a": {"enabled": False}}},
        ),
        (
            "~/.gemini/settings.json",
            servers(a={"url": URL}),
            ".gemini/settings.json",
            {"mcp": {"excluded": ["a"]}},
        ),
    ],
)
def test_a_server_that_a_project_turns_off_is_off_only_there(user, own, entry, projects, off):
    user.save(own, entry)
    user.save(projects, off)
    user.plan()
    steps = Planner(user.keelson, user.env, user.project).plan(user.discovery.found)
    [added] = [step.entry for step in steps if step.action == "add" and step.id == "a"]
    assert added == {"url": URL, "except_projects": [str(user.project)], "agents": added["agents"]}


def test_a_loose_files_workspace_script_does_not_run_in_every_project(user):
    file = user.save("~/copy.json", servers(a={"command": "sh", "args": ["${workspaceFolder}/server.sh"]}))
    assert user.entries(file)["a"]["projects"] == [str(user.project)]


def test_opencodes_tool_rules_become_filters(user):
    mcp = {name: {"type": "remote", "url": f"{URL}/{name}"} for name in "abc"}
    rules = {"tools": {"a*": False, "a_read": True, "write": False}, "permission": {"b_drop_*": "deny"}}
    entries = user.entries(user.save("x.json", {"mcp": mcp} | rules))
    assert [(e.get("tools"), e.get("disabled_tools")) for e in entries.values()] == [
        (["read"], None),
        (None, ["drop_*"]),
        (None, None),
    ]


def test_a_server_goes_to_the_agents_that_had_it_with_claudes_denies(user):
    user.save("~/.claude.json", servers(a={"type": "http", "url": URL}))
    user.save("~/.cursor/mcp.json", servers(alias={"url": URL}))
    user.save(".mcp.json", servers(b={"type": "http", "url": f"{URL}/b"}))
    user.save(".claude/settings.json", {"permissions": {"deny": ["mcp__a__push(x)", "mcp__b", "Bash(rm:*)"]}})
    a, b = (user.plan()[id].entry for id in "ab")
    here = {"projects": [str(user.project)]}
    assert (a["agents"], b["agents"]) == (["claude", "cursor"], ["claude", "copilot"])
    assert a["deny"] == [{"tools": ["push"], "except_agents": a["agents"], **here}]
    assert b["deny"] == [{"tools": ["*"], "except_agents": b["agents"], **here}]
    assert "agents" not in user.plan(user.save("~/loose.json", servers(c={"url": URL})))["c"].entry


def test_duplicates_merge_under_the_stricter_limits(user):
    user.save("~/.claude.json", servers(a={"type": "http", "url": URL}))
    user.save("~/.copilot/mcp-config.json", servers(alias={"url": URL, "tools": ["x", "y"], "timeout": 5000}))
    user.save(
        "~/.gemini/settings.json",
        servers(a={"httpUrl": URL, "includeTools": ["y", "z"], "excludeTools": ["w"]}),
    )
    assert user.entries() == {"a": {"url": URL, "timeout": 5, "tools": ["y"], "disabled_tools": ["w"]}}


def test_other_tokens_or_two_entries_of_one_file_stay_apart(user):
    keyed = [{"url": URL, "headers": {"X-Api-Key": f"{TOKEN}{n}"}} for n in (1, 2)]
    user.save("~/.claude.json", servers(a=keyed[0], twin=keyed[0]))
    user.save("~/.cursor/mcp.json", servers(a=keyed[1]))
    assert {id: [*step.secrets.values()] for id, step in user.plan().items()} == {
        "a": [f"{TOKEN}1"],
        "twin": [f"{TOKEN}1"],
        "a-cursor": [f"{TOKEN}2"],
    }


def test_reserved_malformed_and_clashing_ids_are_renamed(user):
    names = ["code", "my.tool", "my-tool", "my_tool", "@scope/Café", "工具"]
    file = user.save("x.json", {"mcpServers": {name: {"url": URL} for name in names}})
    assert list(user.plan(file)) == ["my-code", "my-tool-2", "my-tool", "my_tool-3", "scope-Cafe", "server"]


@settings(derandomize=True, database=None)
@given(st.text(max_size=60))
def test_any_name_gives_a_valid_id_that_stays(name):
    assert check_id(valid_id(name)) == valid_id(valid_id(name))


@pytest.mark.parametrize(
    "entry",
    [
        {"env": {"GITHUB_TOKEN": TOKEN}},
        {"env": {"DB_PASS": TOKEN}},
        {"env": {"DATABASE_URL": f"postgres://me:{TOKEN}@db/x"}},
        {"env": {"CONNECTION": f"Server=db;Password={TOKEN};Pooling=true"}},
        {"env": {"EXTRA_HEADERS": f'{{"Authorization": "Bearer {TOKEN}"}}'}},
        {"env": {"GH": f"ghp_{TOKEN}{TOKEN}"}},
        {"args": ["--api-key", TOKEN]},
        {"args": [f"--access-token={TOKEN}"]},
        {"args": ["-e", f"API_KEY={TOKEN}"]},
        {"args": ["--header", f"Authorization: Bearer {TOKEN}"]},
        {"args": ["-c", f"API_KEY='{TOKEN}' server --token {TOKEN}"]},
        {"args": [f"redis://:{TOKEN}@db", f"mysql://root:p@{TOKEN}@db"]},
        {"args": [f"{URL}?a=1&apiKey={TOKEN}"]},
        {"url": f"https://me:{TOKEN}@example.test/mcp?token={TOKEN}"},
        {"url": f"https://example.test/s/Ab3{TOKEN.replace('-', '') * 2}/mcp"},
        {"headers": {"Authorization": f"Bearer {TOKEN}"}},
        {"oauth": {"client_secret": TOKEN}},
    ],
)
def test_a_token_leaves_the_entry_and_fills_back_in(entry):
    extractor = SecretExtractor("a", (), {})
    text = json.dumps(extractor.extract(entry))
    assert TOKEN[:4] not in text
    assert json.loads(fill(text, lambda variable: extractor.values[variable.name])) == entry


@pytest.mark.parametrize(
    "value",
    [
        "YOUR_TOKEN_HERE",
        "<token>",
        "your-api-key",
        "ghp_xxxxxxxxxxxxxxxxxxxx",
        "${env:T}",
        "",
        "true",
        "/etc/k",
    ],
)
def test_a_placeholder_or_a_setting_is_no_secret(value):
    entry = {"env": {"API_TOKEN": value, "MAX_TOKENS": "40960", "TOKEN_URL": URL}, "args": ["--token", value]}
    extractor = SecretExtractor("a", (), {})
    assert (extractor.extract(entry), extractor.values) == (entry, {})


def test_secrets_are_kept_in_the_form_that_the_host_fills_in_and_masks():
    extractor = SecretExtractor("a", {"a.password"}, {})
    entry = {
        "url": "https://me:p%40ss1@h/",
        "args": ["pg://app:postgres@db"],
        "env": {"KEY": f"${{env:KEY:-{TOKEN}}}"},
    }
    extractor.extract(entry)
    assert extractor.values == {"a.password-2": "p@ss1", "a.password-3": "postgres", "a.KEY": TOKEN}
