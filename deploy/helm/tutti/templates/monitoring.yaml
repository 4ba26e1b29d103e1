{{- with .Values.monitoring }}
{{- if .podMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "tutti.metadata" (list $ "pods") | nindent 2 }}
    {{- with .labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  selector:
    matchLabels:
      {{- include "tutti.releaseLabels" $ | nindent 6 }}
  # The alerts and the dashboard expect the labels that deploy/prometheus/prometheus.yml gives.
  podMetricsEndpoints:
    - port: http
      interval: {{ .interval }}
      relabelings: [{targetLabel: job, replacement: gateway}]
    - port: metrics
      interval: {{ .interval }}
      honorLabels: true
      relabelings:
        - {targetLabel: job, replacement: stages}
        - {sourceLabels: [__meta_kubernetes_pod_label_app_kubernetes_io_component], targetLabel: stage}
{{- end }}
{{- if .prometheusRule }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "tutti.metadata" (list $ "alerts") | nindent 2 }}
    {{- with .labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  {{- $.Files.Get "files/alerts.yml" | nindent 2 }}
{{- end }}
{{- if .dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "tutti.metadata" (list $ "dashboard") | nindent 2 }}
    grafana_dashboard: "1"
data:
  tutti.json: {{ $.Files.Get "files/dashboard.json" | toJson }}
{{- end }}
{{- end }}
