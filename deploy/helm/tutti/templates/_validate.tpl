{{/* Refuses values that would be ignored, or would give pods that cannot start. The schema checks the rest. */}}
{{- define "tutti.validate" -}}
{{- $values := .Values -}}
{{- $stages := list "thinker" "talker" "code2wav" "diffusion" "vision" -}}
{{- $remedies := dict
  "TUTTI_API_KEY" "secrets.apiKey or secrets.existingSecret, since settings are not secret"
  "HF_TOKEN" "secrets.hfToken or secrets.existingSecret, since settings are not secret"
  "TUTTI_DEVICE" "device, and each stage's cards"
  "TUTTI_HOST" "service or ingress" "TUTTI_PORT" "service or ingress" "TUTTI_GRPC_PORT" "service or ingress" -}}
{{- range $name, $_ := $values.settings -}}
  {{- with get $remedies $name }}{{ fail (printf "settings cannot have %s. Use %s." $name .) }}{{ end -}}
  {{- range $role := $stages -}}
    {{- $rest := trimPrefix (printf "TUTTI_%s_" (upper $role)) $name -}}
    {{- if and (ne $rest $name) (not (has $name (list "TUTTI_VISION_MODEL" "TUTTI_VISION_ENCODER"))) -}}
      {{- fail (printf "settings.%s is for one stage. Set %s.settings.TUTTI_%s." $name $role $rest) -}}
    {{- end -}}
  {{- end -}}
{{- end -}}

{{- if and (eq $values.device "ascend310p") $values.diffusion.enabled $values.diffusion.cards -}}
  {{- fail "An ascend310p cannot run diffusion. Set diffusion.cards=0, as recipes/ascend310p.yaml does." -}}
{{- end -}}
{{- if and (eq $values.device "cpu") $values.singlePod.cards -}}
  {{- fail "singlePod.cards needs a device other than cpu. Set device." -}}
{{- end -}}
{{- $isTextOnly := has (lower (toString $values.settings.TUTTI_TEXT_ONLY)) (list "true" "1" "yes" "on") -}}
{{- if and $isTextOnly (not $values.singlePod.cards) (or $values.talker.enabled $values.code2wav.enabled $values.diffusion.enabled) -}}
  {{- fail "With TUTTI_TEXT_ONLY, the talker, code2wav and diffusion would exit. Set enabled=false for each." -}}
{{- end -}}
{{- range $role, $name := dict "diffusion" "TUTTI_IMAGE_MODEL" "vision" "TUTTI_VISION_MODEL" -}}
  {{- if and (eq (toString (get $values.settings $name)) "none") (get $values $role).enabled (not $values.singlePod.cards) -}}
    {{- fail (printf "With %s=none, the pod %s would have nothing to serve. Set %s.enabled=false." $name $role $role) -}}
  {{- end -}}
{{- end -}}
{{- if $values.singlePod.cards }}{{ include "tutti.validateSinglePod" (list $values $stages) }}{{ end -}}

{{- with $values.secrets -}}
  {{- if and .existingSecret (or .apiKey .hfToken) -}}
    {{- fail "secrets.existingSecret replaces secrets.apiKey and secrets.hfToken. Put those in that Secret." -}}
  {{- end -}}
  {{- if and $values.ingress.enabled (not (or .existingSecret .apiKey $values.ingress.allowAnonymous)) -}}
    {{- fail "The ingress would publish the API with no key. Set secrets.apiKey or secrets.existingSecret, or else ingress.allowAnonymous=true." -}}
  {{- end -}}
{{- end -}}
{{- with $values.modelCache -}}
  {{- if gt (len (compact (list .existingClaim .hostPath .create))) 1 -}}
    {{- fail "Set only one of modelCache.existingClaim, modelCache.hostPath and modelCache.create." -}}
  {{- end -}}
{{- end -}}
{{- end }}

{{- define "tutti.validateSinglePod" -}}
{{- $values := first . -}}
{{- $perStage := list "DEVICE" "DTYPE" "QUANTIZATION" "MAX_MODEL_LEN" "MAX_NUM_SEQS" "MAX_NUM_BATCHED_TOKENS"
  "GPU_MEMORY_UTILIZATION" "KV_CACHE_MEMORY_BYTES" "ENFORCE_EAGER" "THREADS" "ENGINE" "TENSOR_PARALLEL_SIZE" "ENGINE_ARGS"
  "WEIGHT_CACHE_DIR" "WEIGHT_CACHE_BYTES" "SPECULATIVE_CONFIG" -}}
{{- range $role := last . -}}
  {{- $stage := get $values $role -}}
  {{- range keys (omit $stage "enabled" "cards" "settings" "resources") -}}
    {{- fail (printf "With singlePod, the %s has no pod of its own. Move %s.%s to gateway.%s." $role $role . .) -}}
  {{- end -}}
  {{- range keys ($stage.settings | default dict) -}}
    {{- if not (has (trimPrefix "TUTTI_" .) $perStage) -}}
      {{- fail (printf "With singlePod, %s cannot differ between stages. Move it from %s.settings to settings." . $role) -}}
    {{- end -}}
  {{- end -}}
  {{- if gt (int $stage.cards) (int $values.singlePod.cards) -}}
    {{- fail (printf "%s.cards is more than the pod has. Raise singlePod.cards." $role) -}}
  {{- end -}}
  {{- if not (or $stage.enabled (has $role (list "diffusion" "vision"))) -}}
    {{- fail (printf "With singlePod, the model decides whether there is a %s. For no speech, set settings.TUTTI_TEXT_ONLY=true." $role) -}}
  {{- end -}}
{{- end -}}
{{- if $values.secrets.stageTls -}}
  {{- fail "With singlePod, the stages listen only on loopback. Leave out secrets.stageTls." -}}
{{- end -}}
{{- end }}
