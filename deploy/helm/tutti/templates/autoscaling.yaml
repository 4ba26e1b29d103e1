{{- range $role, $pod := include "tutti.workloads" . | fromYaml }}
{{- with $pod.autoscaling }}{{ if .enabled }}
{{- if gt (int .minReplicas) (int .maxReplicas) }}
  {{- fail (printf "%s.autoscaling.minReplicas is above maxReplicas. Raise that." $role) }}
{{- end }}
{{- /* A stage exports its own queue. `tutti serve` exports those of all its stages, which are summed. */}}
{{- $prefix := ternary "tutti_stage" "tutti_replica" (eq $role "gateway") }}
{{- $targets := dict (print $prefix "_requests_waiting") .waiting }}
{{- with .running }}{{ $_ := set $targets (print $prefix "_requests_running") . }}{{ end }}
{{- $hasQueue := ne $pod.imageName "gateway" }}
---
{{- if and $hasQueue $.Values.keda.prometheusUrl }}
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  {{- include "tutti.metadata" (list $ $role) | nindent 2 }}
spec:
  scaleTargetRef: {name: {{ $pod.name }}}
  minReplicaCount: {{ .minReplicas }}
  maxReplicaCount: {{ .maxReplicas }}
  advanced: {horizontalPodAutoscalerConfig: {behavior: {{ toJson .behavior }}}}
  triggers:
    {{- range $metric, $target := $targets }}
    - type: prometheus
      metadata:
        serverAddress: {{ $.Values.keda.prometheusUrl | quote }}
        query: sum(avg_over_time({{ $metric }}{namespace="{{ $.Release.Namespace }}",pod=~"{{ $pod.name }}-[^-]+-[^-]+"}[1m]))
        threshold: {{ quote $target }}
    {{- end }}
{{- else }}
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  {{- include "tutti.metadata" (list $ $role) | nindent 2 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ $pod.name }}}
  minReplicas: {{ .minReplicas }}
  maxReplicas: {{ .maxReplicas }}
  behavior: {{ toJson .behavior }}
  metrics:
    {{- if $hasQueue }}
    {{- range $metric, $target := $targets }}
    - type: Pods
      pods: {metric: {name: {{ $metric }}}, target: {type: AverageValue, averageValue: {{ quote $target }}}}
    {{- end }}
    {{- else }}
    - type: Resource
      resource: {name: cpu, target: {type: Utilization, averageUtilization: {{ .cpuPercent }}}}
    {{- end }}
{{- end }}
{{- end }}{{ end }}
{{- end }}
