"""The advice that `canvas_design_guide` gives a model."""

SECTIONS = {
    "page": (
        "Write the body of one self-contained page. It is shown in a sandboxed frame, where inline <style>, "
        "<script> and <svg> work, as do `data:` images and fonts. Anything loaded from a URL fails, and so "
        "do fetch, storage, cookies, dialogs, form submission and links to other sites, so write a URL out "
        "as text. Escape `&` and `<` in text that you quote, such as code and logs."
    ),
    "layout": (
        "Put the conclusion first, then the evidence. Use one column with headings, the system font and "
        "lines of about 75 characters. The frame's width varies, so use no fixed widths, and give tables "
        "and code `overflow-x: auto`. Align numbers right, and put long detail in <details>."
    ),
    "color": (
        "Set both a text color and a background, and support both themes with `prefers-color-scheme`. Keep "
        "text at a contrast of 4.5:1 or more. Use one accent color, keep red, amber and green for status, "
        "and give every color that has a meaning a word as well."
    ),
    "charts": (
        "Draw charts as inline SVG with a `viewBox`; no chart library can be loaded. Use bars from zero to "
        "compare, lines for change over time, and a table for a few exact values. Label the axes, the units "
        "and each series. Plot only data that you have."
    ),
}


def advice(section: str) -> str:
    """A workflow may name a section of Keelson's guide, so an unknown one gets all, and is told so."""
    if section in SECTIONS:
        return SECTIONS[section]
    unknown = [f"There is no section {section[:100]!r}. This is the whole guide."] if section else []
    return "\n\n".join([*unknown, *(f"## {name}\n{text}" for name, text in SECTIONS.items())])
