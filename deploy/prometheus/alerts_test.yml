# promtool test rules alerts_test.yml
rule_files: [alerts.yml]
evaluation_interval: 15s

tests:
  - name: the last gateway leaves DNS
    interval: 1m
    input_series:
      - {series: 'up{job="gateway", instance="a"}', values: 1 0 0 0 0 stale}
      - {series: 'up{job="gateway", instance="b"}', values: 1 1 1 1 1 stale}
    alert_rule_test:
      - {alertname: TuttiGatewayDown, eval_time: 4m}
      - alertname: TuttiGatewayDown
        eval_time: 7m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: No gateway answers. Read its log.}

  - name: a talker dies, a thinker loses one replica of two, and code2wav loads for long
    interval: 1m
    input_series:
      - {series: 'tutti_stage_replicas{stage="talker", state="serving"}', values: 1 1 0x5 1x20}
      - {series: 'tutti_stage_replicas{stage="talker", state="down"}', values: 0 0 1x5 0x20}
      - {series: 'tutti_stage_replicas{stage="thinker", state="serving"}', values: 2 2 1x20}
      - {series: 'tutti_stage_replicas{stage="code2wav", state="serving"}', values: 0x20}
      - {series: 'tutti_stage_replicas{stage="code2wav", state="loading"}', values: 1x20}
    alert_rule_test:
      - {alertname: TuttiStageDown, eval_time: 2m30s}
      - alertname: TuttiStageDown
        eval_time: 4m
        exp_alerts:
          - exp_labels: {severity: critical, stage: talker}
            exp_annotations: {summary: No talker is running. Read its log.}
      - {alertname: TuttiStageDown, eval_time: 9m}
      - {alertname: TuttiStageNotServing, eval_time: 14m}
      - alertname: TuttiStageNotServing
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: critical, stage: code2wav}
            exp_annotations:
              summary: No code2wav has served for 15 minutes. Its log says whether it is still downloading.

  - name: of a growing queue, a steady one, a shrinking one and a burst, only the first alerts
    interval: 1m
    input_series:
      - {series: 'tutti_replica_requests_waiting{stage="talker", instance="a"}', values: 0+1x15}
      - {series: 'tutti_replica_requests_waiting{stage="talker", instance="b"}', values: 0x15}
      - {series: 'tutti_replica_requests_waiting{stage="thinker", instance="c"}', values: 4x15}
      - {series: 'tutti_replica_requests_waiting{stage="code2wav", instance="d"}', values: 30-1x15}
      - {series: 'tutti_replica_requests_waiting{stage="diffusion", instance="e"}', values: 0x10 9 9 0 0}
    alert_rule_test:
      - alertname: TuttiQueueGrowing
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: warning, stage: talker}
            exp_annotations: {summary: More and more requests wait for the talker. Add a replica of it.}

  - name: a queue grows under `tutti serve`, where only the gateway is scraped
    interval: 1m
    input_series:
      - {series: 'tutti_stage_requests_waiting{stage="talker", replica="a"}', values: 0+1x15}
    alert_rule_test:
      - alertname: TuttiQueueGrowing
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: warning, stage: talker}
            exp_annotations: {summary: More and more requests wait for the talker. Add a replica of it.}

  - name: a fifth of the replies begin to stutter
    interval: 1m
    input_series:
      - {series: 'tutti_spoken_replies_total{playback="smooth"}', values: 0+80x20}
      - {series: 'tutti_spoken_replies_total{playback="stuttered"}', values: 0+1x10 30+20x9}
    alert_rule_test:
      - {alertname: TuttiSpeechStutters, eval_time: 10m}
      - alertname: TuttiSpeechStutters
        eval_time: 18m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: 20% of spoken replies stutter. Add a replica of the bottleneck.}

  - name: one stutter on a quiet server is no alarm
    interval: 1m
    input_series:
      - {series: 'tutti_spoken_replies_total{playback="smooth"}', values: 0x10}
      - {series: 'tutti_spoken_replies_total{playback="stuttered"}', values: 0x4 1x5}
    alert_rule_test:
      - {alertname: TuttiSpeechStutters, eval_time: 8m}

  - name: one of two models loses its thinker
    interval: 1m
    input_series:
      - {series: 'tutti_stage_replicas{stage="thinker", state="serving"}', values: 1x20}
      - {series: 'tutti_model_serving{model="a"}', values: 1x20}
      - {series: 'tutti_model_serving{model="b"}', values: 0x20}
    alert_rule_test:
      - {alertname: TuttiModelNotServing, eval_time: 14m}
      - alertname: TuttiModelNotServing
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: critical, model: b}
            exp_annotations: {summary: b has not served for 15 minutes. /health says which stage it lacks.}
