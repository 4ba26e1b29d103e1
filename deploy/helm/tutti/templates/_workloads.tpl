{{/*
The Deployments, by role. Each is its values over `defaults`, with these added or completed:
name, cards, imageName, imageDevice, hasVllm, and settings (the variables that only this pod has).
*/}}
{{- define "tutti.workloads" -}}
{{- include "tutti.validate" . -}}
{{- $device := .Values.device -}}
{{- $stages := dict -}}
{{- $engine := .Values.thinker.settings | default dict | dig "TUTTI_ENGINE" .Values.settings.TUTTI_ENGINE -}}
{{- $hasVllm := eq (lower (toString $engine)) "vllm" -}}
{{- range $role := list "thinker" "talker" "code2wav" "diffusion" "vision" -}}
  {{- $stage := mergeOverwrite (deepCopy $.Values.defaults) (deepCopy (get $.Values $role)) -}}
  {{- $cards := ternary 0 (int $stage.cards) (eq $device "cpu") -}}
  {{- $own := include "tutti.deviceSettings" (list $ $role $cards $hasVllm) | fromYaml -}}
  {{- /* `vision` runs the thinker's image. */ -}}
  {{- $isThinker := has $role (list "thinker" "vision") -}}
  {{- $needsLibraries := or $cards (and $isThinker $.Values.thinker.enabled $.Values.thinker.cards) -}}
  {{- $_ := mergeOverwrite $stage (dict
    "name" (include "tutti.name" (list $ $role))
    "cards" $cards
    "imageName" (ternary "thinker" $role $isThinker)
    "imageDevice" (ternary "cpu" $device (not $needsLibraries))
    "hasVllm" (and $isThinker $hasVllm)
    "settings" (mergeOverwrite $own ($stage.settings | default dict))) -}}
  {{- if $stage.enabled }}{{ $_ := set $stages $role $stage }}{{ end -}}
{{- end -}}

{{- $gateway := mergeOverwrite (deepCopy .Values.defaults) (deepCopy .Values.gateway) -}}
{{- $_ := set $gateway "name" (include "tutti.name" (list . "gateway")) -}}
{{- $own := dict -}}
{{- if .Values.singlePod.cards -}}
  {{- /* `tutti serve` has a form of each compute setting for one stage, as TUTTI_TALKER_DEVICE. */ -}}
  {{- range $role, $stage := $stages -}}
    {{- range $name, $value := $stage.settings -}}
      {{- $_ := set $own (printf "TUTTI_%s_%s" (upper $role) (trimPrefix "TUTTI_" $name)) $value -}}
    {{- end -}}
  {{- end -}}
  {{- if not $stages.diffusion }}{{ $_ := set $own "TUTTI_IMAGE_MODEL" "none" }}{{ end -}}
  {{- if not $stages.vision }}{{ $_ := set $own "TUTTI_VISION_MODEL" "none" }}{{ end -}}
  {{- $_ := set $gateway "resources" .Values.singlePod.resources -}}
  {{- $_ := mergeOverwrite $gateway (dict "cards" .Values.singlePod.cards "imageName" "serve" "imageDevice" $device "hasVllm" $hasVllm) -}}
  {{- $stages = dict -}}
{{- else -}}
  {{- range $role, $stage := $stages -}}
    {{- $_ := set $own (printf "TUTTI_%s" (upper $role)) (printf "%s:50060" $stage.name) -}}
  {{- end -}}
  {{- $_ := mergeOverwrite $gateway (dict "cards" 0 "imageName" "gateway" "imageDevice" "cpu") -}}
{{- end -}}
{{- $_ := set $gateway "settings" (mergeOverwrite $own ($gateway.settings | default dict)) -}}
{{- toYaml (set $stages "gateway" $gateway) -}}
{{- end }}

{{/* The variables that put a stage on its cards. A container's cards are numbered from 0. */}}
{{- define "tutti.deviceSettings" -}}
{{- $values := (first .).Values }}{{ $role := index . 1 }}{{ $cards := index . 2 }}{{ $hasVllm := last . -}}
{{- if gt $cards 1 }}
  {{- $devices := list }}
  {{- range until $cards }}{{ $devices = append $devices (printf "%s:%d" $values.device .) }}{{ end }}
TUTTI_DEVICE: {{ join "," $devices | quote }}
  {{- if and $hasVllm (not (hasKey $values.settings "TUTTI_TENSOR_PARALLEL_SIZE")) }}
TUTTI_TENSOR_PARALLEL_SIZE: {{ $cards }}
  {{- end }}
{{- else if $cards }}
TUTTI_DEVICE: {{ $values.device }}
{{- else if or (eq $role "vision") $values.singlePod.cards }}
TUTTI_DEVICE: cpu
{{- end }}
{{- if $values.singlePod.cards }}
{{- else if eq $role "code2wav" }}
  {{- /* The shared dtype would change the sound of Qwen2.5-Omni. An empty variable counts as unset. */}}
TUTTI_DTYPE: ""
{{- else if eq $role "vision" }}
  {{- /* The shared values of these are for the main model. */}}
  {{- range list "ENGINE" "ENGINE_ARGS" "TENSOR_PARALLEL_SIZE" "GPU_MEMORY_UTILIZATION" "KV_CACHE_MEMORY_BYTES"
    "MAX_MODEL_LEN" "MAX_NUM_BATCHED_TOKENS" "MAX_NUM_SEQS" "SPECULATIVE_CONFIG" }}
TUTTI_{{ . }}: ""
  {{- end }}
{{- end }}
{{- if and $cards (not (or $values.singlePod.cards $values.settings.TUTTI_SHARES_CARD_WITH)) }}
TUTTI_SHARES_CARD_WITH: none
{{- end }}
{{- end }}
