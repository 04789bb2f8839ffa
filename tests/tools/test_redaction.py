import json
import logging
from pathlib import Path
from urllib.parse import quote

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from keelson_mcp import Host, Refusal
from keelson_mcp.contract.json import encode
from keelson_mcp.features.servers.log import ServerLog, Stderr
from keelson_mcp.settings.loader import parse_config
from keelson_mcp.tools.redaction.masks import MASK
from keelson_mcp.tools.redaction.redactor import MaskedFormatter, Redactor
from tests.support.features import runs_of
from tests.support.policies import bench_in
from tests.support.workflow_files import bash, save

SECRET = 'p"ass/wörd'
HELD = frozenset({SECRET, "12345678", "no"})


def test_a_held_secret_is_masked_however_it_is_spelled():
    mask = Redactor(lambda: HELD).results
    value = {
        SECRET: [f"a {SECRET} b", json.dumps([SECRET]), quote(SECRET, safe="")],
        "n": 12345678,
        "word": "no",
    }
    assert mask.finds(encode(value))
    assert mask.apply(value) == {MASK: [f"a {MASK} b", f'["{MASK}"]', MASK], "n": 12345678, "word": "no"}


def test_a_suspected_value_is_kept_from_records_but_not_from_results():
    redactor = Redactor(lambda: HELD)
    redactor.suspect("maybe-a-token")
    assert redactor.record(["maybe-a-token"]) == encode([MASK])
    assert redactor.results.apply("maybe-a-token") == "maybe-a-token"


# Made of parts, so that no scanner takes this file for a leak.
BODY = "a1B2" * 9
KEY = "-----BEGIN RSA PRIVATE" + f" KEY-----\n{BODY}/+\n{BODY}\nZw==\n-----END RSA PRIVATE KEY-----"
TOKENS = [
    ("github", "", f"ghp_{BODY}", ""),
    ("github", "", f"github_pat_11{BODY}_{BODY}", ""),
    ("gitlab", "", f"glpat-{BODY}", ""),
    ("openai", "", f"sk-proj-{BODY}_x", ""),
    ("anthropic", "", f"sk-ant-api03-{BODY}-AA", ""),
    ("aws", "", "AKIA" + "A1B2" * 4, ""),
    ("aws", '"SecretAccessKey": "', f"{BODY}/+ab", '"'),
    ("slack", "", f"xoxb-123-456-{BODY}", ""),
    ("google", "", f"AIza{BODY[:35]}", ""),
    ("npm", "", f"npm_{BODY}", ""),
    ("pypi", "", f"pypi-AgE{BODY * 2}", ""),
    ("stripe", "", f"sk_live_{BODY}", ""),
    ("jwt", "", f"eyJ{BODY}.eyJ{BODY}.{BODY}", ""),
    ("bearer", "authorization: bearer ", "abc123.x-y", ""),
    ("basic-auth", "Authorization: Basic ", "dXNlcjpwYXNz", ""),
    ("url-password", "postgres://me:", "p@ß!w0rd", "@db/app"),
    ("private-key", "", KEY, ""),
    ("private-key", "", KEY.replace("\n", "\\n"), ""),
    ("private-key", "", KEY.replace("\n", "\r\n  12\t+"), ""),
]


@pytest.mark.parametrize(("category", "before", "token", "after"), TOKENS, ids=[row[0] for row in TOKENS])
def test_a_well_known_format_is_kept_from_records_alone(category, before, token, after):
    redactor = Redactor(lambda: HELD)
    for lead in ("", "a\n", "é", "\ud800", "KEY=", "\x1b[31m", "a\\n", "x%3D"):
        text, masked = (f"{lead}{before}{part}{after} z" for part in (token, f"[REDACTED:{category}]"))
        assert redactor.record([text]) == encode([masked])
        assert (redactor.results.apply(text), redactor.records.apply(masked)) == (text, masked)
        assert (redactor.contains_secret(text), redactor.contains_secret(masked)) == (category, None)


def test_what_only_resembles_a_token_is_left():
    text = (
        f"task-{BODY} sk-learn-is-a-library-with-a-long-name Bearer ${{token}} Bearer tokens expire "
        "https://host:8080/a@b ssh://git@host:22 postgres://me:${PASSWORD}@db redis://:$PASS@db "
        f'if line == "{KEY.splitlines()[0]}": return {"0f" * 32}'
    )
    assert Redactor(frozenset).records.apply(text) == text


def test_the_operators_patterns():
    own = {"badge": r"^pin (?P<secret>\d+)", "shout": "[A-Z]{8}é?"}
    redactor = Redactor(lambda: HELD, lambda: own)
    masked = ["pin [REDACTED:badge]", f"[REDACTED:shout] {MASK}"]
    assert redactor.record(["pin 42", f"ABCDEFGHé {SECRET}"]) == redactor.record(masked) == encode(masked)
    assert redactor.contains_secret(SECRET) == "secret"
    for pattern, told in [("a*", "at least one"), (r"(a)\1", "backreference")]:
        with pytest.raises(Refusal, match=told):
            parse_config(f"[redact.patterns]\nx = '{pattern}'", Path("config.toml"))


@pytest.mark.parametrize("unit", ["a", "eyJ", " eyJaaaaaaaa.", "://a:", "Bearer ", KEY[:32], KEY[:70], "sk-"])
def test_hostile_text_ends(unit):
    """At this size, any search that is quadratic would outlast the test's time limit many times."""
    own, text = {"nested": "(a+)+b"}, unit * (1_000_000 // len(unit))
    masked = Redactor(lambda: HELD, lambda: own).records.apply(f"{text}; ghp_{BODY}")
    assert masked.endswith(" [REDACTED:github]")


def test_a_pattern_that_rescans_is_cut_off_and_leaks_nothing():
    own = {"slow": "a.*b|a"}
    assert Redactor(frozenset, lambda: own).records.apply("a" * 300_000).endswith("[REDACTED:unscanned]")


def test_many_held_values_are_all_found():
    held = frozenset(f"eyJhbGciOiJSUzI1NiJ9-{number:x}-ü" for number in range(2000)) | {
        "a1b2c3d4",
        "c3d4e5f6",
    }
    mask = Redactor(lambda: held).results
    assert mask.apply(" ".join(sorted(held)[::50])) == " ".join([MASK] * 41)
    assert mask.apply("a1b2c3d4e5f6") == MASK
    assert mask.finds(encode(max(held))) and not mask.finds(b'"eyJhbGciOiJSUzI1NiJ9-"')


@settings(derandomize=True, max_examples=150, deadline=None)
@given(
    st.lists(st.sampled_from([SECRET, SECRET[:4], "1234", "5678", f"ghp_{BODY}", KEY, " ", "\n", "é"])),
    st.integers(1, 40),
    st.sampled_from(["results", "records"]),
)
def test_a_stream_is_masked_as_the_whole_is(parts, size, which):
    mask, text = getattr(Redactor(lambda: HELD), which), "".join(parts)
    stream = mask.stream()
    pieces = [stream.feed(text[at : at + size]) for at in range(0, len(text), size)]
    assert "".join(pieces) + stream.finish() == mask.apply(text)


def test_a_stream_learns_of_a_secret_that_came_after_it():
    held = frozenset()
    stream = Redactor(lambda: held).results.stream()
    held = HELD
    assert [stream.feed(f"it is {SECRET[:4]}"), stream.feed(f"{SECRET[4:]}."), stream.finish()] == [
        "it is ",
        f"{MASK}.",
        "",
    ]


def test_logs_hold_no_key_that_came_line_by_line_and_no_token_in_a_traceback(tmp_path):
    redactor = Redactor(frozenset)
    stderr = Stderr(log := ServerLog(tmp_path / "a.log", redactor))
    for line in f"before\n{KEY}\nafter\n".splitlines(keepends=True):
        stderr.feed(line.encode())
    assert log.tail(9) == ["before", "[REDACTED:private-key]", "after"]
    entry = logging.makeLogRecord({"exc_info": (ValueError, ValueError(f"ghp_{BODY}"), None)})
    assert MaskedFormatter("%(message)s", redactor).format(entry).endswith("ValueError: [REDACTED:github]")


async def test_a_workflows_log_holds_no_key(tmp_path):
    (project := tmp_path / "project").mkdir()
    (project / "key").write_text(KEY)
    save(tmp_path / "home", "leak", bash("a", "cat key >&2"))
    async with Host(tmp_path / "home") as host:
        await host.call("mcp__workflow__run", {"name": "leak"}, cwd=project)
        [run] = runs_of(host).list(caller := host.caller(project))
        logged = [
            event.data["text"] for event in runs_of(host).events(run.id, caller) if event.type == "node_log"
        ]
    assert logged == ["[REDACTED:private-key]"]


async def test_a_provider_gets_no_token_and_the_operators_patterns_apply_at_once(tmp_path):
    async with bench_in(tmp_path) as bench:
        bench.configure(redact={"patterns": {"word": "touch(?P<secret>ed)"}})
        assert await bench.turn(path=f"ghp_{BODY}") == "touch[REDACTED:word]"
        assert bench.touched == ["[REDACTED:github]"]
        assert (await bench.call())["content"][0]["text"] == "touched"
