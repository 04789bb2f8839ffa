from hypothesis import given, seed
from hypothesis import strategies as st

from keelson_mcp.code.editor.blocks import Keys
from keelson_mcp.code.editor.draft import FileDraft
from keelson_mcp.features.code.references.text_edits import passages


@seed(1)
@given(st.lists(st.tuples(st.sampled_from(["a", "aa", "b", "a b", ""]), st.booleans())))
def test_the_editor_turns_the_passages_into_the_wanted_text(lines):
    before = [line for line, _ in lines]
    after = [line.replace("a", "b") if changes else line for line, changes in lines]
    draft = FileDraft("\n".join(before), Keys([]))
    for old, new in passages(before, after):
        draft.replace("f", old, new)
    assert draft.text == "\n".join(after)
