"""The only module that imports the OpenTelemetry SDK, which is the optional extra `otel`.

Its provider is not the global one, so neither an embedder's tracing nor a library's is touched.
"""

from collections.abc import Mapping, Sequence

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExportResult
from opentelemetry.sdk.trace.id_generator import IdGenerator
from opentelemetry.sdk.trace.sampling import ALWAYS_ON

from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.tools.telemetry.span import Span
from keelson_mcp.version import VERSION

_TIMEOUT_SECONDS = 3
"""A host that is stopping waits this long for a collector that is down."""
_TIMEOUT_VARIABLES = {"OTEL_EXPORTER_OTLP_TIMEOUT", "OTEL_EXPORTER_OTLP_TRACES_TIMEOUT"}


class _GivenIds(IdGenerator):
    """Gives the SDK the ids that the ledger and the downstream server have already seen."""

    span: Span

    def generate_trace_id(self) -> int:
        return self.span.trace

    def generate_span_id(self) -> int:
        return self.span.id


class _Otlp(OTLPSpanExporter):
    failing = False

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        result = super().export(spans)
        self.failing = result is SpanExportResult.FAILURE
        return result


class Exporter:
    def __init__(self, endpoint: str, headers: Mapping[str, str], env: Mapping[str, str]) -> None:
        self.destination = (endpoint, headers)
        timeout = None if _TIMEOUT_VARIABLES & env.keys() else _TIMEOUT_SECONDS
        self._otlp = _Otlp(endpoint, headers=headers, timeout=timeout)
        self._ids = _GivenIds()
        service = {"service.name": env.get("OTEL_SERVICE_NAME") or "keelson-mcp", "service.version": VERSION}
        self._provider = TracerProvider(
            ALWAYS_ON, Resource.create(service), shutdown_on_exit=False, id_generator=self._ids
        )
        self._provider.add_span_processor(BatchSpanProcessor(self._otlp))
        self._tracer = self._provider.get_tracer("keelson-mcp", VERSION)

    @property
    def error(self) -> Refusal | None:
        if not self._otlp.failing:
            return None
        message = "The collector did not take the last spans."
        return Refusal("telemetry_failed", message, "The host's log has the cause.")

    def send(self, span: Span) -> None:
        """Queue a span for the SDK's own thread."""
        context = Context()
        if span.parent:
            sampled = trace.TraceFlags(trace.TraceFlags.SAMPLED)
            parent = trace.SpanContext(span.trace, span.parent, is_remote=True, trace_flags=sampled)
            context = trace.set_span_in_context(trace.NonRecordingSpan(parent), context)
        self._ids.span = span
        made = self._tracer.start_span(
            span.name, context, trace.SpanKind.SERVER, span.attributes, start_time=span.start
        )
        if "error.type" in span.attributes:
            made.set_status(trace.StatusCode.ERROR)
        made.end(span.end)

    def close(self) -> None:
        """Send what is queued. This blocks."""
        self._provider.shutdown()
