"""The table of `docs/compatibility.md` says what `test_published.py` asserts."""

from pathlib import Path

from tests.published.servers import SERVERS

PAGE = (Path(__file__).parents[2] / "docs/compatibility.md").read_text("utf-8")


def test_the_table_has_each_server_and_its_outcome():
    section = PAGE.partition("## Results")[2].partition("\n## ")[0]
    rows = [line for line in section.splitlines() if line.startswith("| `")]
    assert rows == [f"| `{s.package}` | {s.version} | {s.does} | {s.outcome} |" for s in SERVERS]


def test_at_least_27_of_30_match_after_at_most_one_question():
    matching = sum(server.matches for server in SERVERS)
    assert len({server.package for server in SERVERS}) == len(SERVERS) == 30
    assert matching >= 27
    assert f"{matching} of these 30" in PAGE


def test_each_command_runs_the_version_in_the_table():
    assert [server.id for server in SERVERS if "{package}@{version}" not in server.command] == []
