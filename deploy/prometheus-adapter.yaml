# Values for the prometheus-adapter chart. They give the autoscaler blockscale_queue_seconds: the
# mean time that a pod's calls waited for a worker, and 0 for a pod with no calls.
rules:
  custom:
    - seriesQuery: blockscale_build_info{namespace!="", pod!=""}
      resources:
        overrides:
          namespace: {resource: namespace}
          pod: {resource: pod}
      name: {matches: ^blockscale_build_info$, as: blockscale_queue_seconds}
      metricsQuery: |
        sum by (<<.GroupBy>>) (rate(blockscale_stage_duration_seconds_sum{stage="queue", <<.LabelMatchers>>}[1m]))
          / (sum by (<<.GroupBy>>) (rate(blockscale_stage_duration_seconds_count{stage="queue", <<.LabelMatchers>>}[1m])) > 0)
        or 0 * sum by (<<.GroupBy>>) (blockscale_build_info{<<.LabelMatchers>>})
