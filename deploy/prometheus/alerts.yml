groups:
  - name: tutti
    rules:
      # A stopped container is removed from DNS, and its `up` series disappears. So these rules check what remains.
      - alert: TuttiGatewayDown
        expr: absent(up{job="gateway"} == 1)
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: No gateway answers. Read its log.

      - alert: TuttiStageDown
        expr: sum by (stage) (tutti_stage_replicas{state=~"serving|loading"}) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: No {{ $labels.stage }} is running. Read its log.

      # A stage in a crash loop alternates between loading and down, so it is never down for a full minute.
      - alert: TuttiStageNotServing
        expr: sum by (stage) (tutti_stage_replicas{state="serving"}) == 0
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: No {{ $labels.stage }} has served for 15 minutes. Its log says whether it is still downloading.

      # With several models, a stage of another model hides the outage from the two rules above.
      - alert: TuttiModelNotServing
        expr: |
          max by (model) (tutti_model_serving) == 0
          unless on () sum by (stage) (tutti_stage_replicas{state="serving"}) == 0
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.model }} has not served for 15 minutes. /health says which stage it lacks."

      # Where no stage is scraped, as under `tutti serve`, the gateway's copy of the queue stands in.
      - record: stage:tutti_requests_waiting:avg1m
        expr: |
          sum by (stage) (avg_over_time(tutti_replica_requests_waiting[1m]))
          or sum by (stage) (avg_over_time(tutti_stage_requests_waiting[1m])) unless on () tutti_replica_serving

      - alert: TuttiQueueGrowing
        expr: |
          stage:tutti_requests_waiting:avg1m >= 2
          unless stage:tutti_requests_waiting:avg1m < 1 + stage:tutti_requests_waiting:avg1m offset 5m
        for: 3m
        labels: {severity: warning}
        annotations:
          summary: More and more requests wait for the {{ $labels.stage }}. Add a replica of it.

      - alert: TuttiSpeechStutters
        expr: |
          sum(increase(tutti_spoken_replies_total{playback="stuttered"}[5m]))
            / sum(increase(tutti_spoken_replies_total[5m])) > 0.05
          and sum(increase(tutti_spoken_replies_total{playback="stuttered"}[5m])) >= 3
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of spoken replies stutter. Add a replica of the bottleneck."
