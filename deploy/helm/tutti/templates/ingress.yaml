{{- with .Values.ingress }}{{ if .enabled }}
{{- /* gRPC has an Ingress of its own, since annotations apply to all of an Ingress's rules. */}}
{{- $hosts := dict "http" .host }}
{{- with .grpcHost }}{{ $_ := set $hosts "grpc" . }}{{ end }}
{{- $ingress := . }}
{{- range $port, $host := $hosts }}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  {{- include "tutti.metadata" (list $ $port) | nindent 2 }}
  annotations: {{ merge dict (ternary $ingress.grpcAnnotations dict (eq $port "grpc")) $ingress.annotations | toJson }}
spec:
  {{- with $ingress.className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- with $ingress.tls }}
  tls: {{ toJson . }}
  {{- end }}
  rules:
    - host: {{ quote $host }}
      http:
        paths:
          - path: /
            pathType: Prefix
            backend: {service: {name: {{ include "tutti.name" (list $ "api") }}, port: {name: {{ $port }}}}}
{{- end }}
{{- end }}{{ end }}
