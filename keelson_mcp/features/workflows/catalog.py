"""Finds a caller's workflows: in a trusted project, the home, ribs, the bundled set and agents' saves.

Every lookup checks the files again, at the cost of one `stat` each. The parser is imported only when a file
must be parsed, because every `tools/list` calls this module.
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
MAX_CACHED_FOLDERS = 128
"""How many folders keep their parsed files cached."""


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
        """Backups of the files that saving has overwritten."""
        self._home = home
        self._trust = trust
        self._rib_workflows = rib_workflows
        self._cache: dict[Path | None, dict[str, _Source]] = {}

    def entries(self, project: Project | None) -> list[WorkflowEntry]:
        """The effective workflows and every broken file, sorted by name."""
        return self._effective(self._sources(project), project)

    def exposed(self, project: Project | None) -> list[WorkflowEntry]:
        """The workflows that are exposed as tools. Nothing is parsed unless some file has `expose:`."""
        sources = self._sources(project)
        if not any(source.may_expose for source in sources):
            return []
        entries = self._effective(sources, project)
        return [entry for entry in entries if entry.workflow and entry.workflow.expose]

    def find(
        self, name: str, project: Project | None, shows: Callable[[WorkflowEntry], bool] = lambda entry: True
    ) -> WorkflowEntry:
        """Find a valid workflow. It has a warning for each broken or untrusted file of the same name."""
        entries = list(filter(shows, self.entries(project)))
        matches = [entry for entry in entries if entry.workflow and _fold(entry.name) == _fold(name)]
        broken = [e for e in entries if e.errors and _fold(name) in (_fold(e.name), _fold(Path(e.path).stem))]
        refusal, unread = self._untrusted_files(project)
        unread = [path for path in unread if _fold(path.stem) == _fold(name)]
        match [entry for entry in matches if entry.name == name] or matches:
            case [entry]:
                skipped = [(e.path, "It is broken", str(e.errors[0])) for e in broken]
                skipped += [(str(path), "It is not trusted", refusal.remedy) for path in unread if refusal]
                notes = (
                    Problem(path, 1, f"{why}, so {entry.path} is used.", fix) for path, why, fix in skipped
                )
                return replace(entry, warnings=(*entry.warnings, *notes))
            case [_, *_]:
                names = " or ".join(entry.name for entry in matches)
                raise Refusal("bad_arguments", f"`{name}` could be {names}.", "Give the exact name.")
        if broken:
            raise invalid([error for entry in broken for error in entry.errors])
        if refusal and unread:
            raise refusal
        hint = nearest(name, (entry.name for entry in entries)) or "Run `keelson-mcp workflow list`."
        raise Refusal(
            "unknown_workflow", f"There is no workflow `{name}`.", f"{hint} {refusal or ''}".strip()
        )

    def current(
        self, name: str, path: str | None, text: str, project: Project | None
    ) -> WorkflowEntry | None:
        """Find a run's workflow as it is now: its file, even if broken, or else one that has its name.

        Return None if it is gone, and raise if it is no longer trusted. Older runs have no `path`.
        """
        refusal, unread = self._untrusted_files(project)
        if refusal and any(str(file) == path if path else file.stem == name for file in unread):
            raise refusal
        entries = [*(source.entry for source in self._rib_sources()), *self.entries(project)]
        if path:
            own = [entry for entry in entries if entry.path == path]
        else:
            own = [entry for entry in entries if entry.text == text]
            own += (entry for entry in entries if entry.errors and entry.name == name)
        if own:
            return own[0]
        try:
            entry = self.find(name, project)
        except Refusal as error:
            if error.code == "unknown_workflow":
                return None
            raise
        # An agent or a rib must not take over a run by taking the name of its workflow.
        takeover = entry.scope == "agent" or (entry.scope == "rib" and path is not None)
        return entry if entry.name == name and not takeover else None

    def of_rib(self, id: str, name: str) -> WorkflowEntry | None:
        """A rib's own workflow, even if it is broken or another takes its name."""
        entries = (source.entry for source in self._rib_sources() if source.path.startswith(f"rib:{id}/"))
        return next((entry for entry in entries if entry.name == name), None)

    def ignored(self, project: Project | None) -> Refusal | None:
        """Why the project's workflow files are ignored, if it has any and they are."""
        return self._untrusted_files(project)[0]

    def check(self, text: str, origin: str, project: Project | None, *, stored: bool = False) -> "Loaded":
        """Load a text together with the commands and scripts that it names, as they are now."""
        from keelson_mcp.features.workflows.format.loader import load

        paths: dict[str, str] = {}
        faults: list[Problem] = []

        def files_for(workflow: "Workflow") -> Mapping[str, str]:
            found = list(self._files(workflow, project))
            paths.update((key, path) for key, path, _ in found)
            faults.extend(content for _, _, content in found if isinstance(content, Problem))
            return {key: content if isinstance(content, str) else "unreadable" for key, _, content in found}

        loaded = load(text, origin, files_for, stored=stored)
        errors, warnings = (
            tuple(replace(problem, file=paths.get(problem.file, problem.file)) for problem in problems)
            for problems in ((*loaded.errors, *faults), loaded.warnings)
        )
        return replace(loaded, workflow=None if errors else loaded.workflow, errors=errors, warnings=warnings)

    def with_files(
        self, entry: WorkflowEntry, project: Project | None
    ) -> tuple["Workflow", Sequence[Problem]]:
        """Return the workflow with its commands and named scripts loaded, and all their warnings."""
        if entry.workflow is None:
            raise invalid(entry.errors)
        if not any(node.kind in ("command", "script") for node in entry.workflow.nodes):
            return entry.workflow, entry.warnings
        loaded = self.check(entry.text, entry.path, project)
        if loaded.workflow is None:
            raise invalid(loaded.errors)
        return loaded.workflow, (*entry.warnings, *loaded.warnings)

    def holder(self, name: str, project: Project | None) -> str | None:
        """The file that already uses this name, so that an agent cannot."""
        return self._taken(self._sources(project), project).get(_reserved_form(name))

    def entries_in(self, scope: Scope, search_path: SearchPath) -> dict[str, WorkflowEntry]:
        return {Path(source.path).name: source.entry for source in self._scan(scope, search_path)}

    def destination(self, scope: str, project: Project | None) -> tuple[Scope, SearchPath]:
        if scope == "agent":
            if project is None:
                message = "What an agent saves counts in its own project only, and this connection has none."
                raise Refusal("no_project", message, "Connect from a project.")
            return "agent", self._agent_path(project)
        search_paths = dict(self._search_paths("workflows", project))
        if scope == "home":
            return "home", search_paths["home"]
        if scope != "project":
            raise Refusal("bad_arguments", f"Nothing can be saved to `{scope}`.", "Use `project` or `home`.")
        if "project" in search_paths:
            return "project", search_paths["project"]
        if project is None or self._is_home(project):
            raise Refusal("no_project", "The caller has no project to save to.", "Use the scope `home`.")
        raise self._trust.state(project).problem or untrusted(project)

    def _agent_path(self, project: Project) -> SearchPath:
        name = hashlib.sha256(project.key).hexdigest()[:16]
        return SearchPath(self._home.root / SAVED / name, self._home.root)

    def _taken(self, sources: Sequence[_Source], project: Project | None) -> dict[str, str]:
        """Map each name that agents cannot use to its file. Broken and untrusted files count too."""
        taken = {_reserved_form(path.stem): str(path) for path in self._untrusted_files(project)[1]}
        for entry in (source.entry for source in reversed(sources) if source.scope != "agent"):
            names = [entry.name] if entry.workflow else [entry.name, Path(entry.path).stem]
            taken |= dict.fromkeys(map(_reserved_form, names), entry.path)
        return taken

    def _effective(self, sources: Sequence[_Source], project: Project | None) -> list[WorkflowEntry]:
        """Any other workflow takes precedence over an agent's, even one that was added later."""
        entries = [source.entry for source in sources]
        if any(entry.scope == "agent" for entry in entries):
            taken = self._taken(sources, project)
            for index, entry in enumerate(entries):
                if entry.scope == "agent" and (holder := taken.get(_reserved_form(entry.name))):
                    entries[index] = _clashing(entry, holder)
        return _resolve_duplicates(entries)

    def _is_home(self, project: Project) -> bool:
        """In the user's home folder, `.keelson` is the keelson home itself."""
        return (project.checkout / FOLDER).resolve() == self._home.root

    def _search_paths(self, kind: str, project: Project | None) -> Iterator[tuple[Scope, SearchPath]]:
        if project and self._trust.state(project).trusted and not self._is_home(project):
            yield "project", SearchPath(project.checkout / FOLDER / kind, project.checkout, contained=True)
        yield "home", SearchPath(self._home.root / kind, self._home.root)

    def _untrusted_files(self, project: Project | None) -> tuple[Refusal | None, list[Path]]:
        if project is None or (trust := self._trust.state(project)).trusted or self._is_home(project):
            return None, []
        search_path = SearchPath(project.checkout / FOLDER / "workflows", project.checkout)
        paths = [search_path.folder / name for name in search_path.workflow_files()]
        return (trust.problem or untrusted(project)) if paths else None, paths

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
                    (key, str(search_path.folder / place), search_path.read(place))
                    for _, search_path in self._search_paths(kind, project)
                    for key in keys
                    if (place := search_path.locate(key.removeprefix(f"{kind}/") + ending))
                )
                if first := next(places, None):
                    yield first

    def _sources(self, project: Project | None) -> list[_Source]:
        """Highest precedence first."""
        folders = self._search_paths("workflows", project)
        sources = [source for scope, folder in folders for source in self._scan(scope, folder)]
        saved = self._scan("agent", self._agent_path(project)) if project else []
        return [
            *sources,
            *self._rib_sources(),
            *self._scan("bundled", SearchPath(STARTERS, STARTERS)),
            *saved,
        ]

    def _rib_sources(self) -> list[_Source]:
        known, now = self._cache.get(None, {}), {}
        for rib, texts in self._rib_workflows().items():
            for name, text in texts.items():
                old = known.get(path := f"rib:{rib}/{name}")
                now[path] = old if old and old.content == text else _Source("rib", path, None, text)
        self._cache[None] = now
        return list(now.values())

    def _scan(self, scope: Scope, search_path: SearchPath) -> list[_Source]:
        known, now = self._cache.pop(search_path.folder, {}), {}
        for name in search_path.workflow_files():
            stamp, source = stamp_of(path := f"{search_path.folder}/{name}"), known.get(name)
            if source is None or source.stamp != stamp:
                source = _Source(scope, path, stamp, search_path.read(name))
            now[name] = source
        self._cache[search_path.folder] = now
        for folder in list(self._cache)[:-MAX_CACHED_FOLDERS]:
            self._cache.pop(folder, None)
        return list(now.values())


def _fold(name: str) -> str:
    return re.sub(r"[-_ ]", "", name.casefold())


def _reserved_form(name: str) -> str:
    """Normalize a name so that names which match in lookups or as tool names are equal."""
    return re.sub(r"[\W_]", "", name.casefold())


def _resolve_duplicates(found: Sequence[WorkflowEntry]) -> list[WorkflowEntry]:
    groups: dict[tuple[Scope, str], list[WorkflowEntry]] = {}
    broken: list[WorkflowEntry] = []
    for entry in found:
        (groups.setdefault((entry.scope, entry.name), []) if entry.workflow else broken).append(entry)
    chosen: dict[str, WorkflowEntry] = {}
    for entries in groups.values():
        # Copying a file to start a new workflow must not break the original.
        namesakes = [entry for entry in entries if Path(entry.path).stem == entry.name]
        winners = entries if len(entries) == 1 else namesakes if len(namesakes) == 1 else []
        for entry in entries:
            if entry in winners:
                chosen.setdefault(entry.name, entry)
            else:
                duplicate = next(other for other in (*winners, *entries) if other is not entry)
                broken.append(_clashing(entry, duplicate.path))
    return sorted((*chosen.values(), *broken), key=lambda entry: entry.name)


def _clashing(entry: WorkflowEntry, other: str) -> WorkflowEntry:
    line = next((n for n, text in enumerate(entry.text.split("\n"), 1) if text.startswith("name")), 1)
    problem = Problem(entry.path, line, f"{other} has the name `{entry.name}` too.", "Rename one.")
    return replace(entry, workflow=None, errors=(problem,))
