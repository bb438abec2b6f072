# List this file under `rule_files`, or copy its groups into a PrometheusRule.
# The two thresholds of latency are starting points: `shardline bench` shows what a server can hold.
groups:
  - name: shardline
    rules:
      - alert: ShardlineUnreachable
        expr: up == 0 and on (job, instance) max_over_time(shardline_request_seconds_count[1h])
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer scrapes, which it does even under overload."

      # Not one that is loading for the first time, however long that takes.
      - alert: ShardlineReplicaDown
        expr: shardline_replica_up == 0 and max_over_time(shardline_replica_up[1h]) == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Replica {{ $labels.replica }} of {{ $labels.instance }} has not come back from a restart."

      - alert: ShardlineShardsRestarted
        expr: increase(shardline_restarts_total[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "Shards of {{ $labels.instance }} died. The log names the rank, and --max-restarts sets the replica aside if it goes on."

      - alert: ShardlineRequestsFailing
        expr: |
          sum without (outcome) (rate(shardline_request_seconds_count{outcome=~"generation|incomplete"}[5m]))
            / sum without (outcome) (rate(shardline_request_seconds_count[5m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests to {{ $labels.instance }} fail in the server."

      - alert: ShardlineRefusingRequests
        expr: |
          sum without (outcome) (rate(shardline_request_seconds_count{outcome=~"overloaded|timeout"}[5m]))
            / sum without (outcome) (rate(shardline_request_seconds_count[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} turns away {{ $value | humanizePercentage }} of requests. Add servers, or see /ui for the limit."

      - alert: ShardlineLongQueue
        expr: |
          rate(shardline_request_stage_seconds_sum{stage=~"queue_.*"}[5m])
            / ignoring (stage) group_left sum without (outcome) (rate(shardline_request_seconds_count[5m])) > 2
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The mean request to {{ $labels.instance }} waits {{ $value | humanizeDuration }} in {{ $labels.stage }}."

      - alert: ShardlineSlowFirstToken
        expr: histogram_quantile(0.9, rate(shardline_first_token_seconds_bucket[5m])) > 5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "One request in ten to {{ $labels.instance }} waits over {{ $value | humanizeDuration }} for its first token."

      - alert: ShardlineCacheTooSmall
        expr: rate(shardline_preemptions_total[5m]) > 0.05 * rate(tgi_request_count[5m])
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} keeps preempting sequences. Raise --max-batch-total-tokens or lower --max-batch-size."
