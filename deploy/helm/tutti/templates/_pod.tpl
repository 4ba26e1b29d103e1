{{/* The parts of a pod. Each takes (list $ ROLE WORKLOAD), with a workload from "tutti.workloads". */}}

{{- define "tutti.image" -}}
{{- $image := (first .).Values.image }}{{ $pod := last . -}}
{{- $tag := print $pod.imageDevice (ternary "" "-vllm" (not $pod.hasVllm)) $image.tagSuffix -}}
{{- $path := compact (list (trimSuffix "/" $image.registry) (print "tutti-" $pod.imageName)) | join "/" -}}
{{- $pod.image | default (print $path ":" $tag) -}}
{{- end }}

{{- define "tutti.env" -}}
{{- $root := first . }}{{ $values := $root.Values }}{{ $isGateway := eq (index . 1) "gateway" }}{{ $pod := last . -}}
{{- $own := ternary (dict "TUTTI_GRPC_PORT" 50051) (dict "TUTTI_PORT" 50060 "TUTTI_METRICS_PORT" 9400) $isGateway -}}
{{- if $values.secrets.stageTls -}}
  {{- $_ := merge $own (dict "TUTTI_STAGE_SSL_CERTFILE" "/stage-tls/tls.crt" "TUTTI_STAGE_SSL_KEYFILE" "/stage-tls/tls.key" "TUTTI_STAGE_SSL_CA_CERTS" "/stage-tls/ca.crt") -}}
{{- end -}}
{{- range $name, $text := include "tutti.variables" (mergeOverwrite $own $pod.settings) | fromYaml }}
- {name: {{ $name | quote }}, value: {{ toJson $text }}}
{{- end }}
{{- with include "tutti.secretName" $root }}
  {{- if $isGateway }}
  {{- /* Behind an ingress, a misspelt Secret must stop the gateway, and not leave it open. */}}
- name: TUTTI_API_KEY
  valueFrom: {secretKeyRef: {name: {{ quote . }}, key: TUTTI_API_KEY, optional: {{ or (not $values.ingress.enabled) $values.ingress.allowAnonymous }}}}
  {{- end }}
  {{- $secret := . }}
  {{- $tokens := ternary list (list "HF_TOKEN" "MODELSCOPE_API_TOKEN") (eq $pod.imageName "gateway") }}
  {{- range append $tokens "OTEL_EXPORTER_OTLP_HEADERS" }}
    {{- if not (hasKey $pod.settings .) }}
- name: {{ . }}
  valueFrom: {secretKeyRef: {name: {{ quote $secret }}, key: {{ . }}, optional: true}}
    {{- end }}
  {{- end }}
{{- end }}
{{- if and $isGateway $values.webrtc.enabled }}
- {name: TUTTI_WEBRTC_PORTS, value: "{{ $values.webrtc.port }}"}
  {{- if not (or $pod.settings.TUTTI_WEBRTC_ADDRESS $values.settings.TUTTI_WEBRTC_ADDRESS) }}
- name: TUTTI_WEBRTC_ADDRESS
  valueFrom: {fieldRef: {fieldPath: status.hostIP}}
  {{- end }}
{{- end }}
{{- with $pod.extraEnv }}{{ toYaml . | nindent 0 }}{{ end }}
{{- end }}

{{- define "tutti.probes" -}}
{{- $values := (first .).Values }}{{ $isGateway := eq (index . 1) "gateway" }}{{ $pod := last . -}}
{{- $port := ternary 50051 50060 $isGateway -}}
{{- /* "liveness" also passes while loading and draining, so a long download does not kill the pod. */ -}}
{{- $alive := dict "grpc" (dict "port" $port "service" "liveness") -}}
{{- $ready := dict "grpc" (dict "port" $port) -}}
{{- if eq $pod.imageName "gateway" -}}
  {{- /* Ready even if a stage is down: text works without a talker, and errors name the cause. */ -}}
  {{- $ready = $alive -}}
{{- else if $values.secrets.stageTls -}}
  {{- /* The kubelet's gRPC probe has no TLS. */ -}}
  {{- $command := list "python" "-m" "tutti.probe" (printf "127.0.0.1:%d" $port) -}}
  {{- $ready = dict "exec" (dict "command" $command) -}}
  {{- $alive = dict "exec" (dict "command" (append $command "liveness")) -}}
{{- end -}}
{{- $probes := dict
  "readinessProbe" (merge (dict "periodSeconds" 5 "timeoutSeconds" 5) $ready)
  "livenessProbe" (merge (dict "timeoutSeconds" 10 "failureThreshold" 12) $alive) -}}
{{- if eq $pod.imageName "serve" -}}
  {{- /* It reads the model's configuration from the hub before it starts the gateway. */ -}}
  {{- $_ := set $probes "startupProbe" (merge (dict "timeoutSeconds" 10 "failureThreshold" 60) $alive) -}}
{{- end -}}
{{- range $name, $probe := $pod.probes }}{{ $_ := set $probes $name $probe }}{{ end -}}
{{- toYaml $probes -}}
{{- end }}

{{/* Each volume with its mount, as {name, mountPath, readOnly, source}. */}}
{{- define "tutti.volumes" -}}
{{- $root := first . }}{{ $pod := last . -}}
{{- $cache := include "tutti.modelCache" $root -}}
{{- $isAscend := hasPrefix "ascend" $pod.imageDevice -}}
{{- if or $cache (ne $pod.imageName "gateway") }}
- {name: models, mountPath: /models, source: {{ $cache | default "emptyDir: {}" | fromYaml | toJson }}}
{{- end }}
{{- if $isAscend }}
  {{- /* The host's driver, without which torch cannot be imported. The device plugin adds the device nodes. */}}
  {{- range $name, $path := dict
    "install-info" "/etc/ascend_install.info"
    "driver" "/usr/local/Ascend/driver/lib64"
    "driver-version" "/usr/local/Ascend/driver/version.info"
    "npu-smi" "/usr/local/bin/npu-smi"
    "dcmi" "/usr/local/dcmi" }}
- {name: {{ $name }}, mountPath: {{ $path }}, readOnly: true, source: {hostPath: {path: {{ $path }}}}}
  {{- end }}
{{- end }}
{{- if or $isAscend $pod.hasVllm }}
- {name: shared-memory, mountPath: /dev/shm, source: {emptyDir: {medium: Memory, sizeLimit: {{ ternary "1Gi" "16Gi" (not $pod.hasVllm) }}}}}
{{- end }}
{{- with $root.Values.secrets.stageTls }}
- {name: stage-tls, mountPath: /stage-tls, readOnly: true, source: {secret: {secretName: {{ quote . }}}}}
{{- end }}
{{- end }}

{{/* Where the pod may run. */}}
{{- define "tutti.placement" -}}
{{- $root := first . }}{{ $pod := last . -}}
{{- $placement := pick $pod "nodeSelector" "affinity" "tolerations" "topologySpreadConstraints" "priorityClassName" "runtimeClassName" "schedulerName" -}}
{{- /* `vision` has no chip, but its image needs Ascend's driver. So it joins a thinker's node. */ -}}
{{- $joinsThinker := and (hasPrefix "ascend" $pod.imageDevice) (not $pod.cards) -}}
{{- if $joinsThinker -}}
  {{- $selector := dict "matchLabels" (dict "app" (include "tutti.name" (list $root "thinker"))) -}}
  {{- $terms := list (dict "labelSelector" $selector "topologyKey" "kubernetes.io/hostname") -}}
  {{- $_ := merge $placement.affinity (dict "podAffinity" (dict "requiredDuringSchedulingIgnoredDuringExecution" $terms)) -}}
{{- end -}}
{{- if or $pod.cards $joinsThinker -}}
  {{- $toleration := dict "key" (include "tutti.cardResource" $root) "operator" "Exists" "effect" "NoSchedule" -}}
  {{- $_ := set $placement "tolerations" (prepend $placement.tolerations $toleration) -}}
{{- end -}}
{{- range $key, $value := $placement }}
  {{- if $value }}{{ dict $key $value | toYaml | nindent 0 }}{{ end }}
{{- end }}
{{- end }}
