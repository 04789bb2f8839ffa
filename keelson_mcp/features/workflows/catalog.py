"""Which workflows a caller has: a trusted project's, the home's, the ribs', the bundled ones and agents'.

Every question looks at the files again, at the cost of a `stat` each. The parser is imported only when a
text has to be understood, since every `tools/list` comes through here.
"""

import hashlib
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from keelson_mcp.contract.caller import Project
from keelson_mcp.contract.refusal import Refusal, nearest
from keelson_mcp.features.workflows.format.problems import Problem, invalid
from keelson_mcp.features.workflows.search_paths import SearchPath
from keelson_mcp.projects.trust import FOLDER, Trust, untrusted
from keelson_mcp.settings.home import Home
from keelson_mcp.settings.loader import stamp_of

if TYPE_CHECKING:
    from keelson_mcp.features.workflows.format.definition import Workflow
    from keelson_mcp.features.workflows.format.loader import Loaded

Scope = Literal["project", "home", "rib", "bundled", "agent"]
STARTERS = Path(__file__).with_name("starters")
SAVED = "saved"
"""In the keelson home, where neither agents nor nodes can write."""
MAX_REMEMBERED = 128
"""Folders whose files are kept parsed. Checkouts come and go."""


@dataclass(frozen=True)
class WorkflowEntry:
    name: str
    scope: Scope
    path: str
    """The file, or `rib:ID/NAME`."""
    text: str
    workflow: "Workflow | None"
    """None if there are errors. It has no `files` yet: see `WorkflowCatalog.check`."""
    errors: tuple[Problem, ...] = ()
    warnings: tuple[Problem, ...] = ()


@dataclass(eq=False)
class _Source:
    scope: Scope
    path: str
    stamp: object
    content: str | Problem

    @cached_property
    def may_expose(self) -> bool:
        return isinstance(self.content, str) and bool(re.search(r"""expose["']?[ \t]*:""", self.content))

    @cached_property
    def entry(self) -> WorkflowEntry:
        from keelson_mcp.features.workflows.format.loader import load

        stem = Path(self.path).stem
        if isinstance(self.content, Problem):
            return WorkflowEntry(stem, self.scope, self.path, "", None, (self.content,))
        got = load(self.content, self.path)
        return WorkflowEntry(
            got.name or stem, self.scope, self.path, self.content, got.workflow, got.errors, got.warnings
        )


class WorkflowCatalog:
    def __init__(
        self, home: Home, trust: Trust, rib_workflows: Callable[[], Mapping[str, Mapping[str, str]]] = dict
    ) -> None:
        self.replaced = SearchPath(home.root / SAVED / "replaced", home.root)
        """The texts that saving has replaced."""
        self._home = home
        self._trust = trust
        self._rib_workflows = rib_workflows
        self._seen: dict[Path | None, dict[str, _Source]] = {}

    def entries(self, project: Project | None) -> list[WorkflowEntry]:
        """By name: the workflows in force, and every broken file."""
        return self._in_force(self._sources(project), project)

    def exposed(self, project: Project | None) -> list[WorkflowEntry]:
        """Those that are tools. Unless some file says `expose:`, this parses nothing."""
        sources = self._sources(project)
        if not any(source.may_expose for source in sources):
            return []
        return [
            entry for entry in self._in_force(sources, project) if entry.workflow and entry.workflow.expose
        ]

    def find(self, name: str, project: Project | None) -> WorkflowEntry:
        """A valid entry. If a file that may have been meant is passed over, a warning says so."""
        entries = self.entries(project)
        alike = [entry for entry in entries if entry.workflow and _fold(entry.name) == _fold(name)]
        broken = [e for e in entries if e.errors and _fold(name) in (_fold(e.name), _fold(Path(e.path).stem))]
        distrust, unread = self._unread(project)
        unread = [path for path in unread if _fold(path.stem) == _fold(name)]
        match [entry for entry in alike if entry.name == name] or alike:
            case [entry]:
                passed = [(e.path, "It is broken", str(e.errors[0])) for e in broken]
                passed += [(str(path), "It is not trusted", distrust.remedy) for path in unread if distrust]
                notes = (
                    Problem(path, 1, f"{why}, so {entry.path} is used.", fix) for path, why, fix in passed
                )
                return replace(entry, warnings=(*entry.warnings, *notes))
            case [_, *_]:
                names = " or ".join(entry.name for entry in alike)
                raise Refusal("bad_arguments", f"`{name}` could be {names}.", "Give the exact name.")
        if broken:
            raise invalid([error for entry in broken for error in entry.errors])
        if distrust and unread:
            raise distrust
        hint = nearest(name, (entry.name for entry in entries)) or "Run `keelson-mcp workflow list`."
        raise Refusal(
            "unknown_workflow", f"There is no workflow `{name}`.", f"{hint} {distrust or ''}".strip()
        )

    def of_rib(self, id: str, name: str) -> WorkflowEntry | None:
        """A rib's own workflow, even if it is broken or another takes its name."""
        entries = (source.entry for source in self._of_ribs() if source.path.startswith(f"rib:{id}/"))
        return next((entry for entry in entries if entry.name == name), None)

    def ignored(self, project: Project | None) -> Refusal | None:
        """Why the project's workflows do not count, if it has some that do not."""
        return self._unread(project)[0]

    def check(self, text: str, origin: str, project: Project | None) -> "Loaded":
        """Load a text together with the commands and scripts that it names, as they are now."""
        from keelson_mcp.features.workflows.format.loader import load

        paths: dict[str, str] = {}
        faults: list[Problem] = []

        def files_for(workflow: "Workflow") -> Mapping[str, str]:
            found = list(self._files(workflow, project))
            paths.update((key, path) for key, path, _ in found)
            faults.extend(content for _, _, content in found if isinstance(content, Problem))
            return {key: content if isinstance(content, str) else "unreadable" for key, _, content in found}

        loaded = load(text, origin, files_for)
        errors, warnings = (
            tuple(replace(problem, file=paths.get(problem.file, problem.file)) for problem in problems)
            for problems in ((*loaded.errors, *faults), loaded.warnings)
        )
        return replace(loaded, workflow=None if errors else loaded.workflow, errors=errors, warnings=warnings)

    def holder(self, name: str, project: Project | None) -> str | None:
        """The file that keeps an agent's workflow from having this name."""
        return self._taken(self._sources(project), project).get(_letters(name))

    def files_on(self, scope: Scope, shelf: SearchPath) -> dict[str, WorkflowEntry]:
        return {Path(source.path).name: source.entry for source in self._scan(scope, shelf)}

    def destination(self, scope: str, project: Project | None) -> tuple[Scope, SearchPath]:
        if scope == "agent":
            if project is None:
                message = "What an agent saves counts in its own project only, and this connection has none."
                raise Refusal("no_project", message, "Connect from a project.")
            return "agent", self._of_agents(project)
        shelves = dict(self._shelves("workflows", project))
        if scope == "home":
            return "home", shelves["home"]
        if scope != "project":
            raise Refusal("bad_arguments", f"Nothing can be saved to `{scope}`.", "Use `project` or `home`.")
        if "project" in shelves:
            return "project", shelves["project"]
        if project is None or self._is_home(project):
            raise Refusal("no_project", "The caller has no project to save to.", "Use the scope `home`.")
        raise self._trust.state(project).problem or untrusted(project)

    def _of_agents(self, project: Project) -> SearchPath:
        return SearchPath(
            self._home.root / SAVED / hashlib.sha256(project.key).hexdigest()[:16], self._home.root
        )

    def _taken(self, sources: Sequence[_Source], project: Project | None) -> dict[str, str]:
        """The names of all but agents' workflows, each with its file. A broken or untrusted one counts."""
        taken = {_letters(path.stem): str(path) for path in self._unread(project)[1]}
        for entry in (source.entry for source in reversed(sources) if source.scope != "agent"):
            names = [entry.name] if entry.workflow else [entry.name, Path(entry.path).stem]
            taken |= dict.fromkeys(map(_letters, names), entry.path)
        return taken

    def _in_force(self, sources: Sequence[_Source], project: Project | None) -> list[WorkflowEntry]:
        """An agent's workflow gives way to any other, even to one that came later."""
        entries = [source.entry for source in sources]
        if any(entry.scope == "agent" for entry in entries):
            taken = self._taken(sources, project)
            for index, entry in enumerate(entries):
                if entry.scope == "agent" and (holder := taken.get(_letters(entry.name))):
                    entries[index] = _clashing(entry, holder)
        return _settle(entries)

    def _is_home(self, project: Project) -> bool:
        """In the user's home folder, `.keelson` is the keelson home itself."""
        return (project.checkout / FOLDER).resolve() == self._home.root

    def _shelves(self, kind: str, project: Project | None) -> Iterator[tuple[Scope, SearchPath]]:
        if project and self._trust.state(project).trusted and not self._is_home(project):
            yield "project", SearchPath(project.checkout / FOLDER / kind, project.checkout, fenced=True)
        yield "home", SearchPath(self._home.root / kind, self._home.root)

    def _unread(self, project: Project | None) -> tuple[Refusal | None, list[Path]]:
        if project is None or (standing := self._trust.state(project)).trusted or self._is_home(project):
            return None, []
        shelf = SearchPath(project.checkout / FOLDER / "workflows", project.checkout)
        paths = [shelf.folder / name for name in shelf.workflow_files()]
        return (standing.problem or untrusted(project)) if paths else None, paths

    def _files(
        self, workflow: "Workflow", project: Project | None
    ) -> Iterator[tuple[str, str, str | Problem]]:
        """The key, path and content of each file that the workflow names and that exists."""
        from keelson_mcp.features.workflows.format.definition import CommandNode, ScriptNode

        wanted = [(node.file,) for node in workflow.nodes if isinstance(node, CommandNode)]
        scripts = [node.candidates for node in workflow.nodes if isinstance(node, ScriptNode)]
        for kind, ending, choices in (("commands", ".md", wanted), ("scripts", "", scripts)):
            for keys in dict.fromkeys(choices):
                places = (
                    (key, str(shelf.folder / place), shelf.read(place))
                    for _, shelf in self._shelves(kind, project)
                    for key in keys
                    if (place := shelf.locate(key.removeprefix(f"{kind}/") + ending))
                )
                if first := next(places, None):
                    yield first

    def _sources(self, project: Project | None) -> list[_Source]:
        """Best scope first."""
        sources = [
            s for scope, shelf in self._shelves("workflows", project) for s in self._scan(scope, shelf)
        ]
        saved = self._scan("agent", self._of_agents(project)) if project else []
        return [*sources, *self._of_ribs(), *self._scan("bundled", SearchPath(STARTERS, STARTERS)), *saved]

    def _of_ribs(self) -> list[_Source]:
        known, now = self._seen.get(None, {}), {}
        for rib, texts in self._rib_workflows().items():
            for name, text in texts.items():
                old = known.get(path := f"rib:{rib}/{name}")
                now[path] = old if old and old.content == text else _Source("rib", path, None, text)
        self._seen[None] = now
        return list(now.values())

    def _scan(self, scope: Scope, shelf: SearchPath) -> list[_Source]:
        known, now = self._seen.pop(shelf.folder, {}), {}
        for name in shelf.workflow_files():
            stamp, old = stamp_of(path := f"{shelf.folder}/{name}"), known.get(name)
            now[name] = old if old and old.stamp == stamp else _Source(scope, path, stamp, shelf.read(name))
        self._seen[shelf.folder] = now
        for folder in list(self._seen)[:-MAX_REMEMBERED]:
            self._seen.pop(folder, None)
        return list(now.values())


def _fold(name: str) -> str:
    return re.sub(r"[-_ ]", "", name.casefold())


def _letters(name: str) -> str:
    """What is left of a name both when it is asked for and when it names a tool."""
    return re.sub(r"[\W_]", "", name.casefold())


def _settle(found: Sequence[WorkflowEntry]) -> list[WorkflowEntry]:
    rivals: dict[tuple[Scope, str], list[WorkflowEntry]] = {}
    broken: list[WorkflowEntry] = []
    for entry in found:
        (rivals.setdefault((entry.scope, entry.name), []) if entry.workflow else broken).append(entry)
    chosen: dict[str, WorkflowEntry] = {}
    for entries in rivals.values():
        # A copy made to start a new workflow from must not break the file that bears the name.
        namesakes = [entry for entry in entries if Path(entry.path).stem == entry.name]
        winners = entries if len(entries) == 1 else namesakes if len(namesakes) == 1 else []
        for entry in entries:
            if entry in winners:
                chosen.setdefault(entry.name, entry)
            else:
                rival = next(other for other in (*winners, *entries) if other is not entry)
                broken.append(_clashing(entry, rival.path))
    return sorted((*chosen.values(), *broken), key=lambda entry: entry.name)


def _clashing(entry: WorkflowEntry, other: str) -> WorkflowEntry:
    line = next((n for n, text in enumerate(entry.text.split("\n"), 1) if text.startswith("name")), 1)
    problem = Problem(entry.path, line, f"{other} has the name `{entry.name}` too.", "Rename one.")
    return replace(entry, workflow=None, errors=(problem,))
