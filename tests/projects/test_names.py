import json
import shutil
import subprocess
from urllib.parse import quote

from tests.support.keelson import faulty
from tests.support.web import Web, call, reply, request, text


def git(keelson, *args):
    command = ["git", "-c", "user.name=Test", "-c", "user.email=test@example.com", *map(str, args)]
    subprocess.run(command, cwd=keelson.project, env=keelson.env, check=True, capture_output=True)


def test_a_client_gets_only_a_registered_project(keelson):
    project, worktree = keelson.project, keelson.root / "side é"
    git(keelson, "init")
    git(keelson, "commit", "--allow-empty", "-m", "Begin")
    git(keelson, "worktree", "add", "--detach", worktree)
    (project / "src").mkdir()
    with Web(keelson.configure({"a": faulty("a", sandbox={"read": ["${project}"]})})) as web:

        def whoami(wanted):
            return web.stateless(call("mcp__a__whoami"), path=f"/api/mcp?project={quote(str(wanted))}")

        assert f"keelson-mcp project add {project}" in reply(whoami(project))["error"]["message"]
        assert keelson.data("project", "add", "src") == {"name": "project", "path": str(project)}
        for wanted in ("project", project, f"{project}/src/", worktree):
            folder = json.loads(text(reply(whoami(wanted))))["cwd"]
            assert folder == str(worktree if wanted == worktree else project)
        for wanted in ("", "other", "src", f"{project}/..", f"{project}/none", "/\0", keelson.user_home):
            assert whoami(wanted).status == 404, wanted
        assert web.stateless(request("tools/list"), path="/api/mcp?projct=project").status == 400

        session = web.open("/api/mcp?project=project")
        keelson.data("project", "remove", "project")
        assert web.post(request("ping"), session).status == 404
        assert whoami(worktree).status == 404


def test_names_last_and_stand_for_one_folder(keelson):
    folder = keelson.root / "My Notes"
    folder.mkdir()
    added = keelson.data("project", "add", folder)
    assert added["name"] == "My-Notes" and keelson.data("project", "add", f"{folder}/") == added
    for words, code in [
        (("add", "--name", "My-Notes"), "duplicate_project"),
        (("add", "--name", "a/b"), "bad_arguments"),
        (("add", "none"), "bad_arguments"),
        (("remove", "none"), "unknown_project"),
    ]:
        assert json.loads(keelson.cli("project", *words).stdout)["code"] == code
    keelson.stop()
    assert keelson.data("project", "list") == {"projects": [added]}
    shutil.rmtree(folder)
    with Web(keelson) as web:
        response = web.stateless(request("tools/list"), path="/api/mcp?project=My-Notes")
        assert "no longer at" in reply(response)["error"]["message"]
