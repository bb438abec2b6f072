"""OpenTelemetry spans, made from a request's report once it has ended. Imported only if wanted."""

from time import monotonic, time_ns

from opentelemetry.context import Context
from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import SERVICE_NAME, Resource
from opentelemetry.sdk.trace import SpanLimits, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.sdk.trace.sampling import ALWAYS_ON
from opentelemetry.trace import SpanContext, SpanKind, StatusCode, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from shardline_router.telemetry.request_trace import SUCCESS, BatchSpan, Report, RequestTrace

_LINKS = 1024  # of one request; beyond it the oldest are dropped, and counted in the span
_QUEUED_SPANS = 16_384  # beyond it they are dropped, so a dead collector holds up nothing
_EXPORT_SECONDS = 2  # also what a dead collector can add to a shutdown
_SPANS_AT_ONCE = 64  # encoding them holds the interpreter's lock against the streams


class Tracer:
    """The OTEL_* variables apply as usual: sampler, headers, certificate, resource attributes."""

    def __init__(self, endpoint: str, service_name: str) -> None:
        plain = not endpoint.startswith("https://")  # also for a bare host:port
        exporter = OTLPSpanExporter(endpoint, insecure=plain, timeout=_EXPORT_SECONDS)
        self._processor = BatchSpanProcessor(
            exporter, _QUEUED_SPANS, max_export_batch_size=_SPANS_AT_ONCE
        )
        resource = Resource.create({SERVICE_NAME: service_name})
        limits = SpanLimits(max_links=_LINKS)
        requests = TracerProvider(None, resource, shutdown_on_exit=False, span_limits=limits)
        # A batch is exported when a sampled request links to it, so it is not sampled again.
        batches = TracerProvider(ALWAYS_ON, resource, shutdown_on_exit=False)
        for provider in (requests, batches):
            provider.add_span_processor(self._processor)
        self._requests = requests.get_tracer("shardline")
        self._batches = batches.get_tracer("shardline")
        self._propagator = TraceContextTextMapPropagator()

    def export(self, trace: RequestTrace, report: Report) -> str | None:
        """Return the id of the trace, unless it is not sampled."""
        epoch = time_ns() - int(1e9 * monotonic())
        began, progress = epoch + int(1e9 * trace.arrived), report.progress
        span = self._requests.start_span(
            trace.route,
            self._propagator.extract(trace.client_headers, Context()),
            SpanKind.SERVER,
            {"http.route": trace.route, "gen_ai.request.model": report.model},
            start_time=began,
        )
        if not span.is_recording():
            return None
        facts = {"request_id": trace.id, "outcome": report.outcome, **progress.counts}
        span.set_attributes({f"shardline.{name}": value for name, value in facts.items()})  # type: ignore[misc]
        if progress.first_token is not None:
            span.add_event("first_token", timestamp=began + int(1e9 * progress.first_token))
        if report.outcome != SUCCESS:
            span.set_status(StatusCode.ERROR, report.reason or report.outcome)
        for batch in progress.batches:
            span.add_link(self._export_batch(batch, epoch))
        # A stage that was entered several times is one span, as long as all of them together.
        parent, clock = set_span_in_context(span), began
        for stage, seconds in progress.stages.items():
            if length := int(1e9 * seconds):
                self._requests.start_span(str(stage), parent, start_time=clock).end(clock + length)
                clock += length
        span.end(clock)
        return f"{span.get_span_context().trace_id:032x}"

    def close(self) -> None:
        """Send what is left. This blocks."""
        self._processor.shutdown()  # type: ignore[no-untyped-call]

    def _export_batch(self, batch: BatchSpan, epoch: int) -> SpanContext:
        if not isinstance(batch.span, SpanContext):
            facts = {**batch.attributes, "steps": batch.steps}
            span = self._batches.start_span(
                "batch",
                Context(),
                attributes={f"shardline.{name}": value for name, value in facts.items()},
                start_time=epoch + int(1e9 * batch.began),
            )
            span.end(epoch + int(1e9 * batch.ended))
            batch.span = span.get_span_context()
        return batch.span
