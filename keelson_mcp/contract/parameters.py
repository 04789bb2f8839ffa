"""Parameter types that the viewer treats specially. They are apart from the views, which load slowly."""

from typing import Annotated

from pydantic import Field

Multiline = Annotated[str, Field(json_schema_extra={"format": "multiline"})]
"""The type of an action parameter that is edited in a text area."""
Cursor = Annotated[int, Field(ge=0, lt=2**63, json_schema_extra={"format": "cursor"})]
"""The type of a read's parameter that `Paging` sets. It is no filter, and changing the filter resets it."""
