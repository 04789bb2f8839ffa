"""What the code tools may reach, and which files they see."""

import os
import subprocess
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from keelson_mcp.code.files.workspace import Workspace
from keelson_mcp.contract.caller import Caller, Project, Workplace
from keelson_mcp.projects.detect import find_project
from keelson_mcp.settings.home import Home
from keelson_mcp.system import nofollow
from tests.support.claude_and_copilot import plant
from tests.support.workflow_runs import refusal


def workspace(root, folder="project", place=None):
    (root / folder).mkdir(parents=True, exist_ok=True)
    caller = Caller("model", "m", find_project(root / folder), {"HOME": str(root / "users/me")}, place=place)
    return Workspace.of(caller, Home(root / "state/keelson"))


@pytest.mark.parametrize(
    "folder", ["users/me", "users", "users/me/.ssh", "state", "state/keelson", "state/keelson/runs/1/scratch"]
)
def test_some_folders_are_no_project(tmp_path, folder):
    assert refusal(workspace, tmp_path, folder) == "no_project"


@pytest.mark.parametrize("project", [None, Project("/", Path("/"))])
def test_neither_is_none_or_the_root(tmp_path, project):
    assert refusal(Workspace.of, Caller("client", "c", project, {}), Home(tmp_path)) == "no_project"


def test_a_place_gives_its_own_folders_and_no_more(tmp_path):
    run, docs = tmp_path / "state/keelson/runs/1", tmp_path / "docs"
    plant(tmp_path, {"docs/a": "a", "state/keelson/runs/1/scratch/b": "b"})
    it = workspace(tmp_path, place=Workplace(run / "scratch", (docs,), (run / "scratch", run / "artifacts")))
    assert (it.read("b"), it.read(docs / "a"), it.files(str(docs))) == (b"b", b"a", [str(docs / "a")])
    assert it.resolve("../artifacts/out", write=True) == run / "artifacts/out"
    assert refusal(it.resolve, docs / "a", write=True) == "read_only"
    assert refusal(it.resolve, "../given/x") == refusal(it.resolve, tmp_path / "project") == "outside_project"


def test_no_path_leads_out(tmp_path):
    plant(tmp_path, {"project/in": "in", "project-two/out": "out"})
    it = workspace(tmp_path)
    for name, target in {"up": "../project-two", "dangling": "../new", "loop": "loop", "near": "in"}.items():
        (it.root / name).symlink_to(target)
    os.mkfifo(it.root / "pipe")
    for path in ("../project-two/out", tmp_path / "project-two/out", "up/out", "dangling", "no/../up/out"):
        assert refusal(it.read, path) == "outside_project"
    assert {refusal(it.read, path) for path in ("pipe", "loop", ".", "in/x", "x" * 300)} == {"bad_file"}
    assert refusal(it.read, "loop/../up/out") in ("bad_file", "outside_project")
    assert {refusal(it.read, path) for path in ("", "a\0", "\ud800")} == {"bad_arguments"}
    assert (it.read("near"), it.files()) == (b"in", ["in"])


def test_a_link_that_appears_after_the_check_is_not_followed(tmp_path):
    plant(tmp_path, {"project/sub/file": "in", "other/file": "out"})
    real = workspace(tmp_path).resolve("sub/file")
    real.parent.rename(tmp_path / "aside")
    real.parent.symlink_to(tmp_path / "other")
    with pytest.raises(NotADirectoryError):
        nofollow.read(real, 100)


def test_what_starts_programs_is_not_written_by_any_spelling(tmp_path):
    plant(tmp_path / "project", {".git/HEAD": "", "conf/codex/config.toml": "", "sub/.claude/x": ""})
    it = workspace(tmp_path)
    links = {"g": ".git", ".codex": "conf/codex", ".mcp.json": "m.json", "sub/.claude/settings.json": "../s"}
    for name, target in links.items():
        (it.root / name).symlink_to(target)
    paths = ".git/hooks/x a/b/.git .GIT/config .g\u200cit/x .git./x a/../.keelson/config.toml g/config m.json"
    for path in (*paths.split(), "a/.vscode/mcp.json", "conf/codex/config.toml", "sub/s", ".cursor/mcp.json"):
        assert refusal(it.resolve, path, write=True) == "protected_path", path
    for path in (".gitignore", ".github/workflows/ci.yml", "AGENTS.md", "conf/other", "a.git"):
        assert it.resolve(path, write=True) == it.root / path


def test_a_worktree_inside_an_agents_folder_is_ordinary(tmp_path):
    it = workspace(tmp_path, "users/me/.claude/worktrees/one")
    assert it.resolve("a.py", write=True) == it.root / "a.py"


FILES = ["a", "b.c", "ab/a", "ab/b/a.c", "ab/b/b/b", "b/a/b.c", "b/ab", "b/.a", "b/é c", "b/-"]
PIECES = [
    "a",
    "b",
    "ab",
    "*",
    "**",
    "*.c",
    "?",
    "a?",
    "[ab]",
    "[!a]*",
    "[a-c].c",
    "a*",
    "é c ",
    r"\a",
    "[-a]",
    "[a",
]
RULE = st.builds(
    lambda start, pieces, end: start + "/".join(pieces) + end,
    st.sampled_from(["", "", "!", "/", "!/", "#"]),
    st.lists(st.sampled_from(PIECES), min_size=1, max_size=3),
    st.sampled_from(["", "", "/", "\r"]),
)


def test_the_files_are_those_that_git_lists(tmp_path):
    plant(tmp_path, dict.fromkeys(FILES, ""))
    git = {"cwd": tmp_path, "env": {"PATH": os.environ["PATH"]}}
    subprocess.run(["git", "init", "-q"], check=True, **git)

    @settings(derandomize=True, deadline=None, max_examples=150, database=None)
    @given(st.lists(st.lists(RULE, max_size=3).map("\n".join), min_size=3, max_size=3))
    def agrees(rules):
        plant(tmp_path, dict(zip([".git/info/exclude", ".gitignore", "b/.gitignore"], rules, strict=True)))
        listed = subprocess.check_output(["git", "ls-files", "-zo", "--exclude-standard"], text=True, **git)
        assert Workspace.at(tmp_path).files() == sorted(listed.split("\0")[:-1])

    agrees()
