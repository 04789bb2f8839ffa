import os
import subprocess

import pytest

from keelson_mcp.contract.caller import Project
from keelson_mcp.projects.detect import find_project


def git(folder, *words):
    settings = ["-c", "user.name=t", "-c", "user.email=t@example.com", "-c", "protocol.file.allow=always"]
    env = {"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1"}
    subprocess.run(["git", *settings, *words], cwd=folder, env=env, check=True, capture_output=True)


def repository(path):
    path.mkdir()
    git(path, "init")
    git(path, "commit", "--allow-empty", "-m", "first")
    return path


def plain(folder):
    return Project(str(folder), folder)


@pytest.fixture
def repo(tmp_path):
    return repository(tmp_path / "repo")


def test_a_folder_outside_git_is_its_own_project(tmp_path):
    (tmp_path / ".git").mkdir()
    (tmp_path / "notes").mkdir()
    assert find_project(tmp_path / "notes") == plain(tmp_path / "notes")


def test_a_nested_folder_or_a_link_to_it_finds_the_repository(repo, tmp_path):
    (repo / "a/b").mkdir(parents=True)
    (tmp_path / "link").symlink_to(repo / "a/b")
    assert find_project(repo / "a/b") == find_project(tmp_path / "link") == Project(str(repo / ".git"), repo)


@pytest.mark.parametrize("bare", [False, True])
def test_a_worktree_shares_its_repositorys_id(repo, tmp_path, bare):
    git(tmp_path, "clone", "--bare", repo, "bare.git")
    common = tmp_path / "bare.git" if bare else repo / ".git"
    git(common, "worktree", "add", "--detach", tmp_path / "my tree")
    assert find_project(tmp_path / "my tree") == Project(str(common), tmp_path / "my tree", (common,))


@pytest.mark.parametrize("name", ["lib", "c# lib"])
def test_a_submodule_is_granted_only_its_own_git_directory(repo, tmp_path, name):
    git(repo, "submodule", "add", repository(tmp_path / "upstream"), name)
    own = repo / ".git/modules" / name
    assert find_project(repo / name) == Project(str(own), repo / name, (own,))


@pytest.mark.parametrize("target", ["repo/.git", "repo/.git/worktrees/tree", "nowhere", "\0"])
def test_a_git_file_that_is_not_named_in_turn_grants_nothing(repo, tmp_path, target):
    git(repo, "worktree", "add", tmp_path / "tree")
    (folder := tmp_path / "copy").mkdir()
    (folder / ".git").write_text(f"gitdir: ../{target}\n")
    assert find_project(folder) == plain(folder)


def test_a_link_to_another_repository_grants_nothing(repo, tmp_path):
    (folder := tmp_path / "copy").mkdir()
    (folder / ".git").symlink_to(repo / ".git")
    assert find_project(folder) == plain(folder)


def test_a_git_directory_cannot_name_a_common_directory_that_it_is_not_in(repo, tmp_path):
    folder = tmp_path / "copy"
    (inner := folder / "x/worktrees/w").mkdir(parents=True)
    (folder / ".git").write_text(f"gitdir: {inner}\n")
    for name, text in {"HEAD": "ref: x", "gitdir": folder / ".git", "commondir": repo / ".git"}.items():
        (inner / name).write_text(f"{text}\n")
    assert find_project(folder) == plain(folder)
