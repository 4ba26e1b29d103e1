{{- range $role, $pod := include "tutti.workloads" . | fromYaml }}
{{- with $pod.disruptionBudget }}{{ if .enabled }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "tutti.metadata" (list $ $role) | nindent 2 }}
spec:
  selector: {matchLabels: {app: {{ $pod.name }}}}
  {{- if kindIs "invalid" .minAvailable }}
  maxUnavailable: {{ .maxUnavailable }}
  {{- else }}
  minAvailable: {{ .minAvailable }}
  {{- end }}
  # A pod that is still loading serves nobody, so it must not hold up a node's drain.
  unhealthyPodEvictionPolicy: AlwaysAllow
{{- end }}{{ end }}
{{- if and $.Values.networkPolicy.enabled (ne $role "gateway") }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "tutti.metadata" (list $ $role) | nindent 2 }}
spec:
  podSelector: {matchLabels: {app: {{ $pod.name }}}}
  policyTypes: [Ingress]
  ingress:
    - from: [{podSelector: {matchLabels: {app: {{ include "tutti.name" (list $ "gateway") }}}}}]
      ports: [{port: 50060}]
    {{- /* A rule with an empty `from` would admit everyone. */}}
    {{- with $.Values.networkPolicy.metricsFrom }}
    - from: {{ toJson . }}
      ports: [{port: 9400}]
    {{- end }}
{{- end }}
{{- end }}
