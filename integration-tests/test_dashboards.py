"""The dashboard and the alert rules of deploy/, against a real Prometheus: make test-dashboards."""

import json
import re
import subprocess
from pathlib import Path

import pytest
import yaml
from prometheus import are_finite, program, scraping
from servers import Server, wait_until

from shardline_bench.cli import main as bench

pytestmark = pytest.mark.long

DEPLOY = Path(__file__).parents[1] / "deploy"
ALERTS = DEPLOY / "prometheus-alerts.yml"
RULES = {r["alert"]: r["expr"] for r in yaml.safe_load(ALERTS.read_text())["groups"][0]["rules"]}

# Values for each minute, in promtool's notation. Each alert changes a few from those of HEALTHY.
HEALTHY = {
    "up{}": "1x30",
    "shardline_replica_up{}": "0x14 1x15",
    "shardline_restarts_total{}": "0x30",
    "shardline_preemptions_total{}": "0+1x30",
    "tgi_request_count{}": "0+100x30",
    'shardline_request_seconds_count{outcome="success"}': "0+100x30",
    'shardline_request_seconds_count{outcome="generation"}': "0x30",
    'shardline_request_seconds_count{outcome="overloaded"}': "0+1x30",
    'shardline_request_stage_seconds_sum{stage="queue_kv_memory"}': "0+50x30",
    'shardline_request_stage_seconds_sum{stage="decode"}': "0+900x30",
    'shardline_first_token_seconds_bucket{le="1"}': "0+95x30",
    'shardline_first_token_seconds_bucket{le="20"}': "0+100x30",
    'shardline_first_token_seconds_bucket{le="+Inf"}': "0+100x30",
}
UNREACHABLE = "ShardlineUnreachable"
TROUBLE = {
    UNREACHABLE: {"up{}": "1x19 0x10"},
    "ShardlineReplicaDown": {"shardline_replica_up{}": "1x19 0x10"},
    "ShardlineShardsRestarted": {"shardline_restarts_total{}": "0x25 1x4"},
    "ShardlineRequestsFailing": {'shardline_request_seconds_count{outcome="generation"}': "0+3x30"},
    "ShardlineRefusingRequests": {
        'shardline_request_seconds_count{outcome="overloaded"}': "0+9x30"
    },
    "ShardlineLongQueue": {
        'shardline_request_stage_seconds_sum{stage="queue_kv_memory"}': "0+300x30"
    },
    "ShardlineSlowFirstToken": {'shardline_first_token_seconds_bucket{le="1"}': "0+50x30"},
    "ShardlineCacheTooSmall": {"shardline_preemptions_total{}": "0+10x30"},
}


def test_promtool_accepts_the_rules_and_each_fires_for_its_own_trouble_alone(tmp_path):
    def case(changes, firing, minute=30):
        series = [(name, values) for name, values in (HEALTHY | changes).items() if values]
        check = {
            "expr": 'count by (alertname) (ALERTS{alertstate="firing"})',
            "eval_time": f"{minute}m",
            "exp_samples": [{"labels": f'{{alertname="{name}"}}', "value": 1} for name in firing],
        }
        return {
            "interval": "1m",
            "input_series": [
                {"series": name.replace("{", '{job="j",instance="i",'), "values": values}
                for name, values in series
            ],
            "promql_expr_test": [check],
        }

    cases = [case({}, [], 12), case({}, []), *(case(TROUBLE[name], [name]) for name in RULES)]
    without_a_generator = {"shardline_replica_up{}": None}
    cases.append(case(TROUBLE[UNREACHABLE] | without_a_generator, [UNREACHABLE]))
    (tmp_path / "cases.yml").write_text(json.dumps({"rule_files": [str(ALERTS)], "tests": cases}))
    subprocess.run([program("promtool"), "check", "rules", ALERTS], check=True)
    subprocess.run([program("promtool"), "test", "rules", tmp_path / "cases.yml"], check=True)


def test_every_query_has_a_finite_value_on_a_loaded_server(tiny):
    panels = json.loads((DEPLOY / "grafana-dashboard.json").read_text())["panels"]
    queries = [target["expr"] for panel in panels for target in panel["targets"]]
    selectors = re.findall(r"(?:shardline|tgi)_\w+(?:{.*?})?", "".join(RULES.values()))
    limits = ("--max-batch-size", 4, "--max-queued-requests", 8)
    with Server("--model-id", tiny, *limits) as server, scraping(server.url) as values:
        wait_until(lambda: values("up") == [1], what="the first scrape")
        load = "--concurrency 8 --prompt-tokens 8 --max-tokens 16 --window 1 --max-windows 3"
        assert bench(["--url", server.url, *load.split()]) == 0
        for query in (*queries, *selectors):
            filled = re.sub(r"\$(job|instance)", ".+", query).replace("$__rate_interval", "1m")
            assert are_finite(values(filled)), query
