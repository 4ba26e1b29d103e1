{{/* An object's name, from (list $ "thinker"). The longest ending is 13 characters, and the limit is 63. */}}
{{- define "tutti.name" -}}
{{- $root := first . -}}
{{- if $root.Values.prefixNames -}}
{{- $prefix := $root.Release.Name | replace "." "-" -}}
{{- /* A Service's name must start with a letter. */ -}}
{{- if regexMatch "^[0-9]" $prefix }}{{ $prefix = print "tutti-" $prefix }}{{ end -}}
{{- $prefix | trunc 50 | trimSuffix "-" }}-
{{- end -}}
{{- last . -}}
{{- end }}

{{- define "tutti.releaseLabels" -}}
app.kubernetes.io/name: tutti
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* An object's name, namespace and labels, from (list $ "thinker"). It ends inside the labels. */}}
{{- define "tutti.metadata" -}}
{{- $root := first . -}}
name: {{ include "tutti.name" . }}
namespace: {{ $root.Release.Namespace | quote }}
labels:
  {{- include "tutti.releaseLabels" $root | nindent 2 }}
  app.kubernetes.io/managed-by: {{ $root.Release.Service }}
  app.kubernetes.io/version: {{ $root.Chart.AppVersion | quote }}
{{- end }}

{{/* Variables, with each value as the text that Tutti parses. Helm would print 4294967296 as 4.294967296e+09. */}}
{{- define "tutti.variables" -}}
{{- $texts := dict -}}
{{- range $name, $value := . -}}
  {{- if kindIs "slice" $value -}}
    {{- $_ := set $texts $name (join "," $value) -}}
  {{- else if kindIs "string" $value -}}
    {{- $_ := set $texts $name $value -}}
  {{- else if not (kindIs "invalid" $value) -}}
    {{- $_ := set $texts $name (toJson $value) -}}
  {{- end -}}
{{- end -}}
{{- toYaml $texts -}}
{{- end }}

{{- define "tutti.settings" -}}
{{- include "tutti.variables" (mergeOverwrite (dict "TUTTI_MODEL" .Values.model) .Values.settings) -}}
{{- end }}

{{- define "tutti.secretName" -}}
{{- with .Values.secrets -}}
{{- if .existingSecret }}{{ .existingSecret }}
{{- else if or .apiKey .hfToken }}{{ include "tutti.name" (list $ "secrets") }}
{{- end -}}
{{- end -}}
{{- end }}

{{/* The source of the volume at /models, unless it is lost with its pod. */}}
{{- define "tutti.modelCache" -}}
{{- with .Values.modelCache -}}
{{- if or .existingClaim .create -}}
persistentVolumeClaim: {claimName: {{ .existingClaim | default (include "tutti.name" (list $ "models")) | quote }}}
{{- else if .hostPath -}}
hostPath: {path: {{ .hostPath | quote }}, type: Directory}
{{- end -}}
{{- end -}}
{{- end }}

{{- define "tutti.cardResource" -}}
{{- $vendors := dict "cuda" "nvidia.com/gpu" "ascend910" "huawei.com/Ascend910" "ascend310p" "huawei.com/Ascend310P" -}}
{{- .Values.cards.resource | default (get $vendors .Values.device) -}}
{{- end }}
