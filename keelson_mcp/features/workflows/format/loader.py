"""Loads a workflow from its text, or reports all its problems. It does not read files."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass

from keelson_mcp.features.workflows.format import for_each_checks, graph, yaml_tree
from keelson_mcp.features.workflows.format.definition import CommandNode, ScriptNode, Workflow
from keelson_mcp.features.workflows.format.parse import Parser
from keelson_mcp.features.workflows.format.problems import FormatFinding, Problem, invalid
from keelson_mcp.features.workflows.format.references import References


@dataclass(frozen=True)
class Loaded:
    workflow: Workflow | None
    """None if there are errors."""
    errors: tuple[Problem, ...] = ()
    warnings: tuple[Problem, ...] = ()
    name: str | None = None
    """What the file calls itself, even if it is broken."""


def load(
    text: str,
    origin: str,
    files_for: Callable[[Workflow], Mapping[str, str]] | None = None,
    *,
    stored: bool = False,
) -> Loaded:
    """With `files_for`, the commands and named scripts are checked too, and become part of the workflow."""
    root, errors = yaml_tree.read(text, origin)
    if root is None:
        return Loaded(None, tuple(errors))
    parser = Parser()
    workflow, findings = parser.workflow(root), parser.findings
    if workflow:
        if files_for:
            workflow = workflow.model_copy(update={"files": dict(files_for(workflow))})
            findings += _missing_files(workflow)
        edges = list(graph.check_edges(workflow))
        findings += [*edges, *graph.check_keys(workflow), *References(workflow, ordered=not edges).check()]
        findings += for_each_checks.check(workflow)
    lines, warnings = text.split("\n"), list[Problem]()
    for finding in findings:
        fatal = finding.fatal and not (stored and finding.spares_stored)
        (errors if fatal else warnings).append(_problem(finding, origin, root, lines))
    name = workflow.name if workflow and workflow.name != "?" else None
    return Loaded(None if errors else workflow, _in_order(errors), _in_order(warnings), name)


def prepare(text: str, files: Mapping[str, str]) -> Workflow:
    """Load the workflow that was stored with a run. Raises `invalid_workflow`."""
    loaded = load(text, "workflow", lambda _: files, stored=True)
    if loaded.workflow is None:
        raise invalid(loaded.errors)
    return loaded.workflow


def locate(findings: Iterable[FormatFinding], text: str, origin: str) -> tuple[Problem, ...]:
    """Look up the lines of further findings about a text that has loaded."""
    root, lines = yaml_tree.read(text, origin)[0], text.split("\n")
    assert root
    return _in_order([_problem(finding, origin, root, lines) for finding in findings])


def _problem(finding: FormatFinding, origin: str, root: yaml_tree.Item, lines: list[str]) -> Problem:
    return Problem(finding.file or origin, _line(finding, root, lines), finding.message, finding.fix)


def _missing_files(workflow: Workflow) -> Iterator[FormatFinding]:
    for index, node in enumerate(workflow.nodes):
        if isinstance(node, CommandNode) and not workflow.files.get(node.file, "").strip():
            wanted = f"{node.file}.md"
        elif isinstance(node, ScriptNode) and node.candidates and not node.file(workflow.files):
            wanted = " or ".join(node.candidates)
        else:
            continue
        fix = "Put it in the home, or in the `.keelson` folder of a project that `keelson-mcp trust` covers."
        yield FormatFinding(
            ("nodes", index, node.kind), f"`{node.id}` needs {wanted}, which is missing or blank.", fix
        )


def _in_order(problems: list[Problem]) -> tuple[Problem, ...]:
    return tuple(sorted(dict.fromkeys(problems), key=lambda problem: (problem.file, problem.line)))


def _line(finding: FormatFinding, root: yaml_tree.Item, lines: list[str]) -> int:
    item = root.at(finding.keys)
    if (match := finding.match) is None:
        return item.line
    text, start, word = match.string, match.start(), match[0]
    if finding.file:
        return text.count("\n", 0, start) + 1
    # YAML folds and unindents a scalar, so offsets differ; but the nth use of a word is still the nth.
    earlier = text.count(word, 0, start)
    for index, line in enumerate(lines[item.lines.start : item.lines.stop], item.lines.start):
        if (earlier := earlier - line.count(word)) < 0:
            return index + 1
    return item.line
