# Values for the prometheus-adapter chart. They offer the stages' queues to the HorizontalPodAutoscalers.
rules:
  custom:
    - seriesQuery: '{__name__=~"tutti_(replica|stage)_requests_(waiting|running)",namespace!="",pod!=""}'
      resources:
        overrides:
          namespace: {resource: namespace}
          pod: {resource: pod}
      metricsQuery: sum by (<<.GroupBy>>) (avg_over_time(<<.Series>>{<<.LabelMatchers>>}[1m]))
