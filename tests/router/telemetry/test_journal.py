from prometheus_client.parser import text_string_to_metric_families

from shardline_router.telemetry.instruments import MetricRegistry
from shardline_router.telemetry.journal import KEPT, Journal
from shardline_router.telemetry.metrics import Series
from shardline_router.telemetry.request_trace import Progress, Report, RequestTrace


def test_a_storm_of_refusals_is_bounded_and_leaves_the_successes(caplog):
    caplog.set_level("WARNING", "shardline_router")  # log lines need an event loop
    journal, traces = Journal(), [RequestTrace() for _ in range(KEPT + 2)]
    progress = Progress({"validation": 0.5}, "validation", {})
    for index, trace in enumerate(traces):
        journal.begin(trace, "model", lambda: progress)
        assert journal.find(trace.id)[1].outcome == "running"
        trace.report = Report("model", "overloaded" if index else "success", progress)
        journal.end(trace, trace.report)
    assert [bool(journal.find(trace.id)) for trace in traces[:3]] == [True, False, True]
    assert [trace for trace, _ in journal.recent(2)] == [traces[0], traces[-1], traces[-2]]


def test_any_label_survives_the_template_and_every_change_shows():
    name = 'a "model" 100%s\\ 0.0\n# x 0.0'
    registry = MetricRegistry()
    histogram = Series(registry, model=name).histogram("seconds", "Up to 100% 0.0", (1, 2.5))

    def samples():
        (family,) = text_string_to_metric_families(registry.render().decode())
        assert {sample.labels["model"] for sample in family.samples} == {name}
        return [(sample.labels.get("le"), sample.value) for sample in family.samples]

    histogram.observe(2, times=3)
    assert samples() == [("1", 0), ("2.5", 3), ("+Inf", 3), (None, 6), (None, 3)]
    histogram.observe(1e-7)
    assert samples() == [("1", 1), ("2.5", 4), ("+Inf", 4), (None, 6.0000001), (None, 4)]
    histogram.reset((7,))
    assert samples() == [("7", 0), ("+Inf", 0), (None, 0), (None, 0)]
