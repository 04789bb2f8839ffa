"""A server sees the world that it would see without the host, and its user is asked once for the rest."""

import json
import os
import shlex
import subprocess
import tomllib

import pytest

from tests.support.keelson import child
from tests.support.wire import text_of


@pytest.fixture
def keelson(keelson):
    return keelson.configure({"s": child("snippet_server.py")})


def client(keelson, *answers, **options):
    """One with forms, whose user gives these answers in turn. `asked` has the questions."""
    wire, left = keelson.spawn(**options), list(answers)
    wire.asked = []

    def answer(request):
        wire.asked.append(request["params"]["message"])
        reply = left.pop(0)
        return reply if isinstance(reply, dict) else {"action": "accept", "content": {"allow": reply}}

    wire.answer = answer
    return wire.initialize(capabilities={"elicitation": {}})


def run(wire, code):
    return wire.result("mcp__s__run", code=code)


def value(wire, code):
    """Of a call during which nothing was denied."""
    result = run(wire, code)
    assert not result.get("isError") and "_meta" not in result, text_of(result)
    return json.loads(text_of(result))


def grants(result):
    return [row["grant"] for row in result["_meta"]["keelson/denied"]]


def obey(keelson, result):
    (command,) = grants(result)
    keelson.data(*shlex.split(command)[1:])


def sandbox(keelson):
    return tomllib.loads(keelson.config.read_text())["servers"]["s"]["sandbox"]


WRITE = "r = open('report.txt', 'w').write('x')"


def test_its_folder_and_home_are_the_callers_and_its_caches_private(keelson):
    subprocess.run(["git", "init", "-q", keelson.project], check=True)
    (inner := keelson.project / "inner").mkdir()
    wire = keelson.connect(cwd=inner, XDG_DATA_HOME="/data")
    code = "r = [os.getcwd(), *map(os.getenv, ['HOME', 'XDG_DATA_HOME', 'XDG_CACHE_HOME'])]"
    assert value(wire, code) == [
        str(inner),
        str(keelson.user_home),
        "/data",
        f"{keelson.home}/servers/s/.cache",
    ]
    assert grants(run(wire, "os.listdir('.')")) == ["keelson-mcp grant s --read '${project}'"]


def test_a_swallowed_denial_is_reported_with_a_success(keelson):
    folder, wire = keelson.user_file("Documents/sales/a.csv").parent, keelson.connect()
    code = f"import glob; r = glob.glob('{folder}/*.csv')"
    result = run(wire, code)
    assert not result.get("isError")
    assert f"The sandbox of s denied listing {folder}." in result["content"][1]["text"]
    obey(keelson, result)
    assert value(wire, code) == [f"{folder}/a.csv"]


def test_the_note_is_not_hidden_behind_a_structured_value(keelson):
    wire, code = keelson.connect(), "import glob; r = glob.glob('*')"
    loose = wire.result("mcp__s__structured", code=code)
    assert not loose.get("isError") and "denied listing" in loose["structuredContent"]["keelson/denied"]
    promised = wire.result("mcp__s__promised", code=code)
    assert promised["isError"] and "The call ran" in text_of(promised)
    assert wire.result("mcp__s__promised", code="r = 1")["structuredContent"] == {"value": 1}


@pytest.mark.parametrize(
    ("code", "options"),
    [
        ("open(home + '/.notes/deep/old')", "--read {home}/.notes"),
        ("open(home + '/.config/notes/old', 'a')", "--write {home}/.config/notes"),
        ("os.mkdir(home + '/.fresh')", "--write {home}/.fresh/ --create"),
        ("open(home + '/code/other/.git/HEAD')", "--read {home}/code/other"),
        ("open(home + '/code/beside.txt', 'w')", "--write {home}/code/beside.txt --create"),
        ("open(home + '/.kube/config')", "--read {home}/.kube/config"),
        ("os.listdir(home + '/code')", None),
        ("os.listdir(home)", None),
        ("open(home + '/.ssh/id')", None),
        ("open(home + '/.bashrc', 'a')", None),
    ],
)
def test_the_grant_is_the_narrowest_that_is_useful(keelson, code, options):
    names = ".notes/deep/old .config/notes/old code/other/.git/HEAD code/app/a .kube/config .ssh/id .bashrc"
    for name in names.split():
        keelson.user_file(name)
    wire, code = keelson.connect(cwd=keelson.user_home / "code/app"), f"home = os.environ['HOME']; {code}"
    result = run(wire, code)
    assert grants(result) == [options and f"keelson-mcp grant s {options.format(home=keelson.user_home)}"]
    if options:
        obey(keelson, result)
        assert not run(wire, f"with contextlib.suppress(FileExistsError): {code}").get("isError")


def test_probes_are_reported_only_with_a_failure(keelson):
    keelson.user_file(".netrc")
    wire, probe = client(keelson), "with contextlib.suppress(OSError): open(os.path.expanduser('~/.netrc'))\n"
    assert value(wire, probe + "r = 1") == 1
    assert ".netrc" in text_of(run(wire, probe + "1 / 0"))
    assert (wire.asked, keelson.data("grant", "s")["denied"]) == ([], [])


def test_always_lets_the_held_call_go_on_once_and_keeps_the_process(keelson):
    wire = client(keelson, "always")
    pid = value(wire, "G['calls'] = 0; r = os.getpid()")
    assert value(wire, f"G['calls'] += 1; {WRITE}") == 1
    assert wire.asked[0].startswith(f"s wants to write in this project, {keelson.project}.")
    wire.tools()
    assert value(wire, "r = [os.getpid(), G['calls'], os.listdir()]") == [pid, 1, ["report.txt"]]
    assert sandbox(keelson)["write"] == ["${project}"]
    (row,) = keelson.data("ledger", "list", "--tool", "sandbox.answered")["calls"]
    assert row["actor"].startswith("human:")
    assert "always" in keelson.run("ledger", "show", row["id"]).stdout
    assert value(client(keelson, cwd=keelson.user_file("other/a").parent), WRITE) == 1


def test_reading_is_allowed_alone_unless_the_user_adds_writing(keelson):
    both, code = {"action": "accept", "content": {"allow": "this project", "write": True}}, "r = os.listdir()"
    reader = client(keelson, "this project", {"action": "cancel"}, cwd=keelson.user_file("other/a").parent)
    assert value(reader, code) == ["a"] and run(reader, WRITE)["isError"]
    assert value(client(keelson, both), f"{code}; {WRITE}") == 1


def test_this_project_holds_there_alone(keelson):
    other = client(keelson)
    value(other, "r = 0")
    assert value(client(keelson, "this project"), WRITE) == value(other, WRITE) == 1
    keelson.stop()
    assert value(client(keelson), WRITE) == 1
    assert run(keelson.connect(cwd=keelson.user_file("other/a").parent), WRITE)["isError"]
    keelson.data("grant", "s", "--this-project", "--revoke", "--write", "${project}")
    assert run(keelson.connect(), WRITE)["isError"]


def test_a_no_is_stored_and_not_asked_again(keelson):
    wire = client(keelson, "no")
    results = [run(wire, WRITE), run(wire, WRITE)]
    keelson.stop()
    for result in (*results, run(client(keelson), WRITE)):
        assert result["isError"] and len(result["content"]) == 1
    assert keelson.data("grant", "s")["denied"] == []


@pytest.mark.parametrize(
    "reply", [{"action": "decline"}, {"action": "cancel"}, {"action": "accept", "content": {}}]
)
def test_an_unanswered_form_is_not_repeated_and_waits_for_the_operator(keelson, reply):
    wire = client(keelson, reply)
    command = "keelson-mcp grant s --write '${project}'"
    assert grants(run(wire, WRITE)) == grants(run(wire, WRITE)) == [command]
    assert len(wire.asked) == 1
    keelson.stop()
    assert command in keelson.run("grant", "s").stdout
    assert keelson.data("grant", "s", "--decline", "--write", "${project}")["denied"] == []


def test_credentials_are_never_put_in_a_form(keelson):
    config, key, wire = keelson.user_file(".kube/config"), keelson.user_file(".ssh/id"), client(keelson)
    assert "Those are credentials" in text_of(run(wire, f"open('{config}')"))
    assert wire.asked == []
    for refused in ("--read ~/.ssh", "--write ~/.ssh/id", "--read ~/.config", "--read ~/.claude.json"):
        keelson.user_file(".config/a"), keelson.user_file(".claude.json")
        assert json.loads(keelson.cli("grant", "s", *refused.split()).stdout)["code"] == "dangerous_grant"
    keelson.data("grant", "s", "--read", config, "--read", key)
    assert sandbox(keelson)["read_credentials"] == [str(config), str(key)]
    assert value(wire, f"r = open('{config}').read() + open('{key}').read()") == "oldold"
    assert run(wire, f"open('{keelson.user_file('.kube/other')}')")["isError"]


def test_time_limits_stand_still_while_the_user_is_asked(keelson):
    settings = keelson.user_file(".notes/settings")
    start = f"G['settings'] = open(os.path.expanduser('~/.notes/{settings.name}')).read()"
    keelson.configure({"s": child("snippet_server.py", start, timeout=4, startup_timeout=4)})
    wire = client(keelson, "always")
    answer = wire.answer
    wire.answer = lambda request: (subprocess.run(["sleep", "5"]), answer(request))[1]
    assert value(wire, "r = G['settings']") == "old"


def test_what_was_denied_at_its_start_is_reported_with_the_first_call(keelson):
    blocked = keelson.user_file(".commander/config.json")
    start = f"with contextlib.suppress(OSError): open('{blocked.parent}' + '/config.json')"
    wire = keelson.configure({"s": child("snippet_server.py", start)}).connect()
    assert f"denied reading {blocked}" in text_of(run(wire, "r = 1"))
    assert value(wire, "r = 1") == 1


def test_a_link_in_a_grants_place_widens_nothing(keelson):
    (keelson.project / "out").mkdir()
    grants = {"write": ["${project}", "${project}/out"]}
    wire = keelson.configure({"s": child("snippet_server.py", sandbox=grants)}).connect()
    assert run(wire, f"os.rmdir('out'); os.symlink('/', 'out'); open('{keelson.user_file('papers/a')}')")[
        "isError"
    ]


@pytest.mark.parametrize("library", ["json", "pydantic"])
def test_a_projects_env_file_does_not_stop_a_server_from_starting(keelson, library):
    (keelson.project / ".env").write_text("KEY=decoy")
    start = f"from {library} import *; G['settings'] = open('.env').read()"
    wire = keelson.configure({"s": child("snippet_server.py", start)}).connect()
    result = run(wire, "r = G['settings']")
    assert result["content"][0]["text"] == '""'
    assert (".env" in text_of(result)) == (library == "json")
    assert (".env" in text_of(run(wire, "1 / 0"))) == (library == "pydantic")


def test_a_program_that_is_allowed_runs_from_the_next_call(keelson):
    keelson.user_file("tools/hello", "#!/bin/sh\necho hi").chmod(0o755)
    wire = client(keelson, "always")
    code = "import subprocess; r = subprocess.getoutput('~/tools/hello')"
    assert "from its next call on" in text_of(run(wire, code))
    assert value(wire, code) == "hi"


def test_a_file_in_tmp_that_the_call_names_is_kept(keelson):
    named, scratch = (f"/tmp/test-{os.urandom(8).hex()}" for _ in range(2))
    value(keelson.connect(), f"open('{named}', 'w'); open('/tmp/' + '{scratch[5:]}', 'w')")
    keelson.stop()
    assert not os.path.exists(scratch)
    os.unlink(named)


def test_git_libraries_get_the_identity_and_no_token(keelson):
    keelson.user_file(".gitconfig", '[user]\nname = Ada\n[url "https://decoy@example.com/"]\ninsteadOf = x:')
    code = "import subprocess; r = [subprocess.getoutput('cd /; git config -l')]\n"
    code += "r.append(open(os.path.expanduser('~/.gitconfig')).read())"
    for seen in value(keelson.connect(), code):
        assert "Ada" in seen and "decoy" not in seen


def test_a_server_with_data_in_its_private_home_keeps_finding_it(keelson):
    (private := keelson.home / "servers/s").mkdir(parents=True)
    (private / "notes.txt").write_text("old")
    code = "r = [open(os.path.expanduser('~/notes.txt')).read(), open('notes.txt').read()]"
    assert value(keelson.connect(), code) == ["old", "old"]
    assert "notes.txt" in keelson.run("doctor").stdout
    keelson.configure({"s": child("snippet_server.py", sandbox={"home": "user"})})
    assert value(keelson.connect(), "r = os.environ['HOME']") == str(keelson.user_home)


def test_a_private_home_is_there_by_choice_and_is_never_taken_up_by_accident(keelson):
    private = str(keelson.home / "servers/s")
    value(keelson.connect(), f"open('{private}/made-later', 'w')")
    keelson.stop()
    assert value(keelson.connect(), "r = os.environ['HOME']") == str(keelson.user_home)
    keelson.configure({"s": child("snippet_server.py", sandbox={"home": "private"}, env={"OWN": "${home}"})})
    code = "r = [os.environ['HOME'], os.environ['OWN'], os.getcwd()]"
    assert value(keelson.connect(), code) == [private, private, str(keelson.project)]
