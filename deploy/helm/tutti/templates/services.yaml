{{- range $role, $pod := include "tutti.workloads" . | fromYaml }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "tutti.metadata" (list $ $role) | nindent 2 }}
    {{- if ne $role "gateway" }}
    tier: {{ ternary "vision" "stage" (eq $role "vision") }}
    {{- end }}
spec:
  selector: {app: {{ $pod.name }}}
  # One DNS record for each pod: the gateway balances the load, and Prometheus scrapes every pod.
  clusterIP: None
  # The gateway checks each pod itself, to distinguish loading from down.
  publishNotReadyAddresses: true
  ports:
    {{- if eq $role "gateway" }}
    - {name: http, port: 8000}
    {{- else }}
    - {name: grpc, port: 50060}
    - {name: metrics, port: 9400}
    {{- end }}
{{- end }}
---
# For clients.
apiVersion: v1
kind: Service
metadata:
  {{- include "tutti.metadata" (list . "api") | nindent 2 }}
  {{- with .Values.service.annotations }}
  annotations: {{ toJson . }}
  {{- end }}
spec:
  {{- if ne .Values.service.type "ClusterIP" }}
  type: {{ .Values.service.type }}
  {{- end }}
  selector: {app: {{ include "tutti.name" (list . "gateway") }}}
  ports:
    - {name: http, port: 8000}
    - {name: grpc, port: 50051{{ if and .Values.ingress.enabled .Values.ingress.grpcHost }}, appProtocol: kubernetes.io/h2c{{ end }}}
