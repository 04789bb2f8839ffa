"""Views: the data that a block or a snapshot returns for the viewer to draw. They contain no markup."""

from functools import cache
from graphlib import CycleError, TopologicalSorter
from typing import Annotated, Any, ClassVar, Literal, Self, get_args

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    SerializerFunctionWrapHandler,
    TypeAdapter,
    ValidationError,
    model_serializer,
    model_validator,
)

from keelson_mcp.contract.json import well_formed
from keelson_mcp.contract.refusal import Refusal

MAX_TEXT = 1_000_000
MAX_ROWS = 5000
MAX_ITEMS = 500
MAX_PARTS = 50
MEDIA_TYPE = r"^(image|audio)/[A-Za-z0-9.+-]+$"


def _well_formed(value: object) -> object:
    """A file name or a server's reply may hold a lone surrogate, which must not break the page."""
    return well_formed(value) if isinstance(value, str) else value


Tone = Literal["ok", "warn", "error", "busy", "muted"]
Prose = Annotated[str, Field(max_length=MAX_TEXT), BeforeValidator(_well_formed)]
Scalar = Prose | bool | int | float | None


class _Part(BaseModel):
    # Most hosts never draw a view, so no validator is built before its first use.
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)

    @model_serializer(mode="wrap")
    def _omit_unset(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """Omit unset fields, because a model may read this too."""
        fields = type(self).model_fields
        return {
            name: value
            for name, value in dump(self).items()
            if fields[name].is_required() or value not in (None, [], {})
        }


class Link(_Part):
    """A surface, as `name` or `rib.name`. `params` go to the reads of its blocks."""

    surface: str
    params: dict[str, Scalar] = {}


class Action(_Part):
    """A block's action, as `name` or `block/name`. Its form asks for the arguments not given here."""

    name: str
    arguments: dict[str, Any] = {}
    schemas: dict[str, dict[str, Any]] = {}
    """For an argument that is an object whose fields are known only now, their JSON Schema."""


class Text(_Part):
    """Styled text. A tone makes it a badge, and `time` shows an ISO date in the reader's time zone."""

    text: Prose
    tone: Tone | None = None
    style: Literal["code", "time"] | None = None
    link: Link | None = None


Cell = Scalar | Text


class _Item(_Part):
    link: Link | None = None
    actions: list[Action] = Field(default=[], max_length=MAX_PARTS)


class Paging(_Part):
    """Says that a list is part of a longer one, and how to reach the rest."""

    start: int | None = Field(default=None, ge=0)
    """How many items come before these, if that is known."""
    total: int | None = Field(default=None, ge=0)
    previous: dict[str, Scalar] = {}
    """The `parameters.Cursor` values that give the page before. Other parameters keep theirs."""
    next: dict[str, Scalar] = {}
    cut: Literal[True] = True
    """Always sent, so that a bare `Paging()` still says that there is more."""


class _View(_Part):
    is_view: ClassVar[bool] = True
    title: str | None = None
    subject: Prose | None = None
    """On the outermost view of a detail page: what the page is about, which becomes its title."""
    key: str | None = None
    """Tells it from others of its kind. It keeps its scroll position for as long as its key stays."""


class _Listing(_View):
    empty: str | None = None
    """What to say when there is nothing to list."""
    no_match: str | None = None
    """What to say in place of `empty` while the page's filter is set. By default, that nothing matches."""
    paging: Paging | None = None


class Markdown(_View):
    kind: Literal["markdown"] = "markdown"
    text: Prose


class Log(_View):
    """What a program printed, drawn as a terminal would. It scrolls to its end as it grows."""

    kind: Literal["log"] = "log"
    text: Prose
    from_start: bool | None = None
    """It opens at its start instead, and does not follow its end."""
    links: list[Text] = Field(default=[], max_length=MAX_PARTS)
    """Shown above it, such as links to the other parts of a long log."""


class Code(_View):
    """Plain text, shown exactly and from its start."""

    kind: Literal["code_block"] = "code_block"
    text: Prose


class Media(_View):
    """An image or a sound. `data` is in base64."""

    kind: Literal["media_file"] = "media_file"
    mime_type: str = Field(pattern=MEDIA_TYPE)
    data: str


class Html(_View):
    """A page of the rib's own, shown in a sandboxed frame with no network and no credential."""

    kind: Literal["html"] = "html"
    html: Prose
    height: int = Field(default=360, ge=20, le=4000)


class TableRow(_Item):
    cells: list[Cell]


class Table(_Listing):
    kind: Literal["table"] = "table"
    columns: list[str] = Field(max_length=MAX_PARTS)
    rows: list[list[Cell] | TableRow] = Field(max_length=MAX_ROWS)

    @model_validator(mode="after")
    def _rectangular(self) -> Self:
        for number, row in enumerate(self.rows):
            if (width := len(row if isinstance(row, list) else row.cells)) != len(self.columns):
                raise ValueError(f"row {number} has {width} cells for {len(self.columns)} columns")
        return self


class Node(_Part):
    id: str
    label: str | None = None
    state: str | None = None
    tone: Tone | None = None
    link: Link | None = None


class Graph(_Listing):
    """A directed graph with no cycle, drawn in layers. An edge is `(from, to)`."""

    kind: Literal["graph"] = "graph"
    nodes: list[Node] = Field(max_length=MAX_ITEMS)
    edges: list[tuple[str, str]] = Field(default=[], max_length=MAX_ROWS)
    chosen: str | None = None
    """The id of the node that the page shows more of. It is marked, and scrolled into sight."""

    @model_validator(mode="after")
    def _layered(self) -> Self:
        before: dict[str, list[str]] = {node.id: [] for node in self.nodes}
        if len(before) < len(self.nodes):
            raise ValueError("two nodes have the same id")
        for start, end in self.edges:
            if unknown := {start, end} - before.keys():
                raise ValueError(f"an edge names {min(unknown)!r}, which is no node")
            before[end].append(start)
        try:
            TopologicalSorter(before).prepare()
        except CycleError as error:
            raise ValueError(f"the edges make a cycle: {' → '.join(error.args[1])}") from None
        return self


class Stat(_Part):
    label: str
    value: Scalar
    note: str | None = None
    tone: Tone | None = None


class Stats(_View):
    kind: Literal["stats"] = "stats"
    items: list[Stat] = Field(max_length=MAX_PARTS)


class Bar(_Part):
    label: str
    value: float = Field(ge=0)
    note: str | None = None
    """Shown in place of the number."""
    tone: Tone | None = None


class Bars(_Listing):
    kind: Literal["bars"] = "bars"
    items: list[Bar] = Field(max_length=MAX_ITEMS)
    total: float | None = Field(default=None, gt=0)
    """The value of a full bar. By default, the largest."""


class Chart(_Listing):
    """Lines over evenly spaced labels. Each series has a value, or None, for each label."""

    kind: Literal["chart"] = "chart"
    labels: list[str] = Field(max_length=MAX_ROWS)
    series: dict[str, list[float | None]] = Field(max_length=6)

    @model_validator(mode="after")
    def _aligned(self) -> Self:
        for name, values in self.series.items():
            if len(values) != len(self.labels):
                raise ValueError(f"{name!r} has {len(values)} values for {len(self.labels)} labels")
        return self


class Card(_Item):
    title: str
    badge: Cell = None
    body: Prose | None = None
    """Markdown."""
    fields: dict[str, Cell] = Field(default={}, max_length=MAX_PARTS)


class Cards(_Listing):
    kind: Literal["cards"] = "cards"
    items: list[Card] = Field(max_length=MAX_ITEMS)


class Row(_Item):
    title: str
    badge: Cell = None
    note: Cell = None
    body: Prose | None = None
    """Markdown."""
    depth: int | None = Field(default=None, ge=0, le=MAX_PARTS)
    """Indents it under the row before, so that rows make a tree."""


class Rows(_Listing):
    kind: Literal["rows"] = "rows"
    items: list[Row] = Field(max_length=MAX_ROWS)
    follow: bool | None = None
    """The page opens at its end, and stays there as the rows grow, unless the reader scrolls up."""


class Actions(_View):
    """Each is a button, or an open form if it still needs arguments."""

    kind: Literal["actions"] = "actions"
    items: list[Action] = Field(max_length=MAX_PARTS)
    pinned: bool | None = None
    """Keeps its buttons in one place in the window, however the page grows or scrolls."""


class Board(_View):
    kind: Literal["board"] = "board"
    sections: "list[View]" = Field(max_length=MAX_PARTS)


_Content = Markdown | Log | Code | Media | Html
_Any = _Content | Table | Graph | Stats | Bars | Chart | Cards | Rows | Actions | Board
View = Annotated[_Any, Field(discriminator="kind")]
KINDS = tuple(view.model_fields["kind"].default for view in get_args(_Any))


def claims_view(data: object) -> bool:
    """Whether JSON says that it is a view. Any other JSON is shown as it is."""
    return isinstance(data, dict) and data.get("kind") in KINDS


@cache
def _views() -> TypeAdapter[View]:
    return TypeAdapter(View)


def parse_view(data: object) -> View:
    """Raises `Refusal` if the JSON is not a valid view."""
    try:
        return _views().validate_python(data)
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"])) or "view"
        message = f"The view cannot be drawn: {place[:200]}: {first['msg'][:300]}."
        raise Refusal("bad_view", message, "Build it with the view classes of `keelson_mcp`.") from None
