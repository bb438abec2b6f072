"""The series that dashboards read, and the manual's list of them."""

import asyncio
import re
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from shardline_router.telemetry.instruments import Histogram, MetricRegistry
from tests.router.engine.rig import Rig, built, engine_config, request, running
from tests.router.scheduling.pretend import limits

ROOT = Path(__file__).parents[3]
METHODS = ('method="prefill"', 'method="decode"')
FAILURES = ("validation", "overloaded", "template", "generation", "incomplete", "dropped")
TGI_SERIES = {
    "counter": {
        "tgi_request_count": [""],
        "tgi_request_success": [""],
        "tgi_request_failure": [f'err="{kind}"' for kind in FAILURES],
        "tgi_batch_concat": [
            f'reason="{r}"' for r in ("backpressure", "wait_exceeded", "chunking")
        ],
        "tgi_batch_inference_count": METHODS,
        "tgi_batch_inference_success": METHODS,
        "tgi_batch_inference_failure": METHODS,
    },
    "gauge": {
        "tgi_queue_size": [""],
        "tgi_batch_current_size": [""],
        "tgi_batch_current_max_tokens": [""],
        "tgi_batch_max_total_tokens": [""],
        "tgi_batch_total_tokens": [""],
    },
    "histogram": {
        "tgi_request_duration": [""],
        "tgi_request_validation_duration": [""],
        "tgi_request_queue_duration": [""],
        "tgi_request_inference_duration": [""],
        "tgi_request_mean_time_per_token_duration": [""],
        "tgi_request_generated_tokens": [""],
        "tgi_request_input_length": [""],
        "tgi_request_max_new_tokens": [""],
        "tgi_request_skipped_tokens": [""],
        "tgi_batch_next_size": [""],
        "tgi_batch_inference_duration": METHODS,
        "tgi_batch_forward_duration": METHODS,
        "tgi_batch_decode_duration": METHODS,
        "tgi_batch_filter_duration": METHODS,
        "tgi_batch_concat_duration": METHODS[1:],
    },
}

# All that the queries of TGI's own Grafana dashboard select. A histogram gives a finite quantile
# only if it has observations.
TGI_DASHBOARD_PRESENT = (
    *("tgi_queue_size", "tgi_batch_current_size", "tgi_batch_current_max_tokens"),
    *('tgi_request_failure{err="validation"}', 'tgi_batch_concat{reason="backpressure"}'),
)
TGI_DASHBOARD_OBSERVED = (
    *("tgi_request_count", "tgi_request_success"),
    *("tgi_request_generated_tokens_sum", "tgi_request_generated_tokens_count"),
    'tgi_request_duration_bucket{le="+Inf"}',
    'tgi_request_queue_duration_bucket{le="+Inf"}',
    'tgi_request_mean_time_per_token_duration_bucket{le="+Inf"}',
    'tgi_request_input_length_bucket{le="+Inf"}',
    'tgi_request_generated_tokens_bucket{le="+Inf"}',
    'tgi_request_skipped_tokens_bucket{le="+Inf"}',
    'tgi_batch_inference_duration_bucket{le="+Inf",method="prefill"}',
    'tgi_batch_inference_duration_bucket{le="+Inf",method="decode"}',
    'tgi_batch_forward_duration_bucket{le="+Inf",method="decode"}',
    'tgi_batch_decode_duration_bucket{le="+Inf",method="decode"}',
    'tgi_batch_filter_duration_bucket{le="+Inf",method="decode"}',
    'tgi_batch_concat_duration_bucket{le="+Inf",method="decode"}',
)


@pytest.fixture(scope="module")
def registry():
    sizes = limits(max_input_tokens=5000, max_total_tokens=6000)
    return built(sizes, engine_config(speculate=2), ("unused",))[1]


def test_every_tgi_series_is_there_with_its_type(registry):
    text, values = registry.render().decode(), Rig(None, registry, None).metrics()
    for kind, families in TGI_SERIES.items():
        for name, label_sets in families.items():
            assert f"# TYPE {name} {kind}\n" in text
            for labels in label_sets:
                series = name + "_count" * (kind == "histogram") + (labels and f"{{{labels}}}")
                assert values[series] == 0
    assert "_created" not in text


def test_load_feeds_every_series_of_tgis_dashboard():
    async def scenario():
        async with running() as rig:
            with rig.engine.reserve(1) as long:
                long.submit(request(new=400))
                await anext(long)
                await rig.generate(seed=1)
            return rig.metrics()

    values = asyncio.run(scenario())
    assert set(TGI_DASHBOARD_PRESENT) <= set(values)
    assert [series for series in TGI_DASHBOARD_OBSERVED if not values.get(series)] == []


@pytest.mark.parametrize("name", ["grafana-dashboard.json", "prometheus-alerts.yml"])
def test_our_dashboard_and_alerts_name_only_series_that_exist(registry, name):
    named = set(re.findall(r"\b(?:shardline|tgi)_\w+", (ROOT / "deploy" / name).read_text()))
    assert named
    assert named <= {series.partition("{")[0] for series in Rig(None, registry, None).metrics()}


def test_the_buckets_are_tgis(registry):
    def bounds(name):
        text = registry.render().decode()
        *finite, last = re.findall(rf'^{name}_bucket{{le="(.*?)"}}', text, re.MULTILINE)
        assert last == "+Inf"
        return finite

    durations = bounds("tgi_request_duration")
    assert list(map(float, durations)) == pytest.approx([1e-4 * 1.5**k for k in range(1, 36)])
    assert durations[0] == "0.00015000000000000001"
    assert bounds("tgi_request_input_length") == [str(50 * k) for k in range(1, 101)]
    assert bounds("tgi_request_generated_tokens") == [str(60 * k) for k in range(1, 101)]
    assert bounds("tgi_batch_next_size") == [str(size) for size in range(1, 1025)]
    assert bounds("tgi_request_skipped_tokens") == ["0", "1", "2"]


def test_prometheus_parser_reads_back_any_label():
    name, histogram, registry = 'a "b" \\n\n100%s é} 0.0', Histogram([1]), MetricRegistry()
    registry.add("seconds", "100% of them", {"model": name}, histogram)
    histogram.observe(2.5)
    (family,) = text_string_to_metric_families(registry.render().decode())
    assert (family.type, family.documentation) == ("histogram", "100% of them")
    assert [sample[:3] for sample in family.samples] == [
        ("seconds_bucket", {"model": name, "le": "1"}, 0),
        ("seconds_bucket", {"model": name, "le": "+Inf"}, 1),
        ("seconds_sum", {"model": name}, 2.5),
        ("seconds_count", {"model": name}, 1),
    ]


def test_the_manual_lists_every_series_with_its_type(registry):
    manual = (ROOT / "docs/metrics.md").read_text()
    listed = set(re.findall(r"^\| `([\w:]+)` \| (\w+) \|", manual, re.MULTILINE))
    assert listed == set(re.findall(r"# TYPE (\S+) (\w+)", registry.render().decode()))
