import operator
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from keelson_mcp.features.workflows.format.conditions import evaluate, parse
from keelson_mcp.features.workflows.format.substitution import TemplateValues

VALUES = TemplateValues(
    outputs={
        "a": "yes\n",
        "n": "12 apples",
        "odd": "x && y",
        "j": '{"t":true,"z":null,"l":[1],"o":{"k":2.0}}',
    }
)
OPERATORS = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    ">": operator.gt,
    "<=": operator.le,
    ">=": operator.ge,
}


@pytest.mark.parametrize(
    "when",
    [
        "$a.output == 'yes'",
        "$n.output>'5'",
        "$odd.output == 'x && y'",
        "$skipped.output != 'x'",
        "$j.output.t == 'true' && $j.output.o.k == '2'",
        "$j.output.z == '' && $j.output.l == '' && $j.output.no == '' && $a.output.f == ''",
        "$a.output == 'yes' || $a.output == 'no' && $a.output == 'no'",
        "$a.output == 'no' && $a.output > '1' || $a.output == 'yes'",
    ],
)
def test_holds(when):
    verdict = evaluate(when, VALUES)
    assert (verdict.holds, verdict.warning) == (True, None)


def test_a_non_number_misses_with_a_warning_whatever_follows():
    verdict = evaluate("$a.output > '1' || $a.output == 'yes'", VALUES)
    assert not verdict
    assert "$a.output is 'yes'" in verdict.warning


@pytest.mark.parametrize(
    "when",
    [
        "",
        "$a.output",
        "$a.output = 'x'",
        '$a.output == "x"',
        "$a.output > 3",
        "$a.output > 'x'",
        "$a.field == 'x'",
        "($a.output == 'x')",
        "$a.output == 'x' &&",
        "$a.output == 'x' and $a.output == 'y'",
        "$inputs.output == 'x'",
        "$ARGUMENTS == 'x'",
    ],
)
def test_malformed(when):
    with pytest.raises(ValueError, match=r"compar"):
        parse(when)


ATOMS = st.tuples(st.integers(-3, 3), st.sampled_from(list(OPERATORS)), st.integers(-3, 3))


@settings(derandomize=True)
@given(st.lists(st.lists(ATOMS, min_size=1, max_size=3), min_size=1, max_size=3))
def test_agrees_with_python(groups):
    values = TemplateValues(outputs={f"n{n}": f"{n}\n" for n in range(-3, 4)})
    when = " || ".join(" && ".join(f"$n{a}.output {op} '{b}'" for a, op, b in group) for group in groups)
    assert evaluate(when, values).holds == any(all(OPERATORS[op](a, b) for a, op, b in g) for g in groups)


@settings(derandomize=True)
@given(st.text())
def test_an_output_cannot_change_the_condition(text):
    with suppress(ValueError):
        parse(text)
    assert evaluate("$a.output == 'x'", TemplateValues(outputs={"a": f"x' || {text}"})).holds is False
