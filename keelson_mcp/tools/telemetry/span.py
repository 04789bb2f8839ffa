"""A span as a call records it, before the OpenTelemetry SDK is involved."""

import time
from dataclasses import dataclass, field


@dataclass(slots=True)
class Span:
    trace: int
    id: int
    parent: int | None
    start: int = field(default_factory=time.time_ns)
    end: int = 0
    name: str = ""
    attributes: dict[str, str | int] = field(default_factory=dict)
