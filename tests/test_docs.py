"""The manual's links, and the lists in it that must follow the product."""

import re
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = sorted(ROOT.glob("docs/*.md"))


def unfenced(page):
    return re.sub(r"^```.*?^```", "", page.read_text("utf-8"), flags=re.S | re.M)


def links(page):
    targets = re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", unfenced(page)))
    return [target for target in targets if "://" not in target]


def anchors(page):
    headings = re.findall(r"^#+ (.+)", unfenced(page), flags=re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*sorted(ROOT.glob("*.md")), *PAGES], ids=lambda p: p.name)
def test_links_resolve(page):
    def resolves(link):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        return target.exists() and (not anchor or anchor in anchors(target))

    assert [link for link in links(page) if not resolves(link)] == []


def test_the_readme_lists_every_page():
    table = (ROOT / "README.md").read_text("utf-8").partition("## Documentation")[2]
    assert sorted(re.findall(r"\(docs/([\w-]+\.md)\)", table)) == sorted(page.name for page in PAGES)


def test_the_table_of_layers_is_the_one_that_is_enforced():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))
    enforced = project["tool"]["importlinter"]["contracts"][0]["layers"]
    section = unfenced(ROOT / "docs/architecture.md").partition("## Layers")[2].partition("\n## ")[0]
    rows = re.findall(r"^\| (`[^|]+)\|", section, flags=re.M)
    assert [" | ".join(re.findall(r"`(\w+)", row)) for row in rows] == enforced


def test_the_paths_that_contributors_are_sent_to_exist():
    table = unfenced(ROOT / "CONTRIBUTING.md").partition("| To change | Open |")[2]
    paths = re.findall(r"`([^`]+)`", " ".join(re.findall(r"^\|[^|]+\|(.+)\|$", table, flags=re.M)))
    assert paths
    assert [path for path in paths if not (ROOT / "keelson_mcp" / path).exists()] == []
