import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from keelson_mcp.features.workflows.requirements import programs_in
from tests.support.workflow_files import bash, save


@pytest.mark.parametrize(
    ("source", "programs"),
    [
        ("A=1 a \"x; no $(b 'no)' | c)\" 2>&1 >no && ! d <(e) # no", "a b c d e"),
        ("if [[ $x && no =~ (no|no) ]]; then a; fi; for no in no; do b; done; ((no++))", "a b"),
        ("case $x in\n no|\\\nno|no) a ;;\n # no\n (no) b;;\nesac; c", "a b c"),
        ("a <<'EOF' | b\nno 'no\nEOF\nc \\\n no", "a b c"),
        ("own() { a; }; function mine { b; }; own; mine; x=(no no); ./no; $no", "a b"),
        ("command -v no && no; echo ${x:-no; no}; a; . venv/bin/activate; no", "a"),
        ("a; export PATH=$PWD/bin:$PATH; no", "a"),
    ],
)
def test_programs_are_told_from_other_words(source, programs):
    assert sorted(use[0] for use in programs_in(source)) == programs.split()


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.lists(st.sampled_from([*"\"'`\\\n (){}<>;&|#$=a", "$(", "<<", "case a in ", "[[ "])).map("".join))
def test_any_text_can_be_read(source):
    assert all(source.startswith(use[0], use.start()) for use in programs_in(source))


def test_validate_names_what_a_run_would_lack(keelson):
    path = save(
        keelson.home,
        "w",
        bash("a", "git status | absent-program; uv --version"),
        {"id": "b", "tool": "mcp__absent__tool"},
        {"id": "c", "tool": "mcp__code__shell"},
        {"id": "d", "prompt": "Go.", "provider": "copilot", "allowed_tools": ["Read", "absent_tool"]},
        {"id": "e", "prompt": "Go.", "provider": "stub", "allowed_tools": ["canvas_publish"]},
    )
    report = keelson.data("workflow", "validate", path)
    lines = path.read_text().split("\n")
    named = ["absent-program", "mcp__absent__tool", "absent_tool", "copilot"]
    assert report["valid"]
    for name, warning in zip(named, report["warnings"], strict=True):
        assert name in warning and name in lines[int(warning.split(":")[1]) - 1]
    assert len(keelson.data("workflow", "validate", path, "--provider=stub")["warnings"]) == 3

    keelson.configure(providers={"copilot": {"kind": "pi", "command": "absent-agent"}})
    assert "absent-agent" in keelson.data("workflow", "validate", path)["warnings"][-1]
