"""The tools with which a run publishes a page, under the names that Keelson's workflows allow."""

from typing import Annotated, Any

from pydantic import Field

from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.contract.rib import Rib, RibContext
from keelson_mcp.features.canvas.design_guide import SECTIONS, advice
from keelson_mcp.features.canvas.store import PageStore
from keelson_mcp.tools.redaction.redactor import Redactor

MAX_PAGE_BYTES = 512 * 1024
_Title = Annotated[str, Field(min_length=1, max_length=80)]
_Body = Annotated[str, Field(min_length=1, description="The page's body, up to 512 KiB.")]
_Slug = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9._-]*$", max_length=100)]
_Section = Annotated[str, Field(description=f"One of {', '.join(SECTIONS)}. Leave it out for all.")]


def declare(rib: Rib, store: PageStore, redactor: Redactor) -> None:
    @rib.tool(traits=["needs_workplace"])
    async def canvas_publish(ctx: RibContext, title: _Title, html: _Body, name: _Slug | None = None) -> Any:
        """Publish an HTML page for the user to read in the viewer. The page can load nothing, so put its
        styles, scripts and images inline. `name` is a slug: it replaces the project's page of that slug."""
        mask = redactor.outbound.apply
        title, html, name = mask(title), mask(html), mask(name)
        body = html.encode(errors="replace")
        if len(body) > MAX_PAGE_BYTES:
            message = f"The page has {len(body):,} bytes, and the limit is {MAX_PAGE_BYTES:,}."
            raise Refusal("page_too_large", message, "Shorten it, or publish it as several pages.")
        slug, updated = store.put(ctx.project, name, title, body)
        key = f"canvas:artifact:{slug}"
        return {"key": key, "slug": slug, "title": title, "updated": updated, "bytes": len(body)}

    @rib.tool(read_only=True, traits=["needs_workplace"])
    async def canvas_design_guide(ctx: RibContext, section: _Section = "") -> str:
        """Advice on writing a page for `canvas_publish`."""
        return advice(section)
