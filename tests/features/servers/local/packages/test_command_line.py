import shlex

import pytest

from keelson_mcp.features.servers.local.packages.command_line import parse


@pytest.mark.parametrize(
    ("line", "packages", "options", "runs"),
    [
        ("npx -y @a/b@latest -y --port 1", "@a/b@latest", "", [None, "-y", "--port", "1"]),
        ("/opt/bin/npx --yes --quiet -- a", "a", "", [None]),
        ("npx -p a --package=b@2 c x", "a b@2", "", ["c", "x"]),
        ("npx --registry https://r.test a .", "a", "--registry=https://r.test", [None, "."]),
        ("npx -p a -c 'b | c'", "a", "", ["sh", "-c", "b | c"]),
        ("npx github:a/b", "github:a/b", "", [None]),
        ("npm exec a --yes -- --port 1", "a", "", [None, "--port", "1"]),
        ("uvx a@latest --from x", "a@latest", "", ["a", "--from", "x"]),
        ("uvx -qq -p3.12 -w b 'a[x]>=1'", "a[x]>=1", "-p=3.12 -w=b", ["a"]),
        ("uvx --python /usr/bin/python3 a", "a", "--python=/usr/bin/python3", ["a"]),
        ("uv tool run --from=git+https://g.test/a@v1 b", "git+https://g.test/a@v1", "", ["b"]),
        ("uvx git+https://g.test/a", "git+https://g.test/a", "", [None]),
        ("uvx --refresh --from a python -m a", "a", "", ["python", "-m", "a"]),
    ],
)
def test_what_is_fetched_and_what_runs(line, packages, options, runs):
    command = parse(shlex.split(line))
    assert command.request.packages == tuple(packages.split())
    assert command.request.options == tuple(options.split())
    assert [command.program, *command.args] == runs


@pytest.mark.parametrize(
    "line",
    [
        *("node a.js", "npm start", "uv run a.py", "npx", "npx -y", "uvx --from", "uvx python@3.12 a.py"),
        *("npx .", "npx /src/a", "npx a.tgz", "npx --no-install a", "npx -p file:../a a"),
        *("uvx --from . a", "uvx --from 'a @ file:///src' a", "uvx --with-editable /src a", "uvx -w ./b a"),
    ],
)
def test_other_commands_and_local_code_are_left_alone(line):
    assert parse(shlex.split(line)) is None
