apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "tutti.metadata" (list . "settings") | nindent 2 }}
data:
  {{- include "tutti.settings" . | nindent 2 }}
{{- with .Values.secrets }}
{{- if or .apiKey .hfToken }}
---
apiVersion: v1
kind: Secret
metadata:
  {{- include "tutti.metadata" (list $ "secrets") | nindent 2 }}
data:
  {{- with .apiKey }}
  TUTTI_API_KEY: {{ b64enc . | quote }}
  {{- end }}
  {{- with .hfToken }}
  HF_TOKEN: {{ b64enc . | quote }}
  {{- end }}
{{- end }}
{{- end }}
{{- with .Values.modelCache }}
{{- if .create }}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  {{- include "tutti.metadata" (list $ "models") | nindent 2 }}
  annotations: {helm.sh/resource-policy: keep}
spec:
  accessModes: {{ toJson .accessModes }}
  resources: {requests: {storage: {{ .size }}}}
  {{- with .storageClass }}
  storageClassName: {{ quote . }}
  {{- end }}
{{- end }}
{{- end }}
