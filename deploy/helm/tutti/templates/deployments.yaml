{{- $settings := include "tutti.settings" . | fromYaml }}
{{- range $role, $pod := include "tutti.workloads" . | fromYaml }}
{{- $this := list $ $role $pod }}
{{- $isGateway := eq $role "gateway" }}
{{- $volumes := include "tutti.volumes" $this | fromYamlArray }}
{{- $resources := deepCopy ($pod.resources | default dict) }}
{{- if $pod.cards }}{{ $_ := mergeOverwrite $resources (dict "limits" (dict (include "tutti.cardResource" $) $pod.cards)) }}{{ end }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "tutti.metadata" (list $ $role) | nindent 2 }}
    {{- if not $isGateway }}
    tier: {{ ternary "vision" "stage" (eq $role "vision") }}
    {{- end }}
spec:
  {{- if not (or $pod.autoscaling.enabled (kindIs "invalid" $pod.replicas)) }}
  replicas: {{ $pod.replicas }}
  {{- end }}
  selector: {matchLabels: {app: {{ $pod.name }}}}
  {{- if and $pod.cards (not $.Values.cards.spare) }}
  strategy: {rollingUpdate: {maxSurge: 0, maxUnavailable: 1}}
  {{- else }}
  strategy: {rollingUpdate: {maxSurge: 1, maxUnavailable: 0}}
  {{- end }}
  progressDeadlineSeconds: 7200 {{- /* Allows time for the first download. */}}
  template:
    metadata:
      labels:
        {{- $labels := merge (dict "app" $pod.name "app.kubernetes.io/component" $role) (include "tutti.releaseLabels" $ | fromYaml) }}
        {{- merge $labels $pod.podLabels | toYaml | nindent 8 }}
      annotations:
        checksum/settings: {{ list $settings $.Values.secrets | toJson | sha256sum | quote }}
        {{- with $pod.podAnnotations }}{{ toYaml . | nindent 8 }}{{ end }}
    spec:
      {{- $drain := $pod.settings.TUTTI_DRAIN_SECONDS | default $settings.TUTTI_DRAIN_SECONDS | default 120 }}
      terminationGracePeriodSeconds: {{ $pod.terminationGracePeriodSeconds | default (add $drain 15) }}
      automountServiceAccountToken: false
      enableServiceLinks: false {{- /* A Service named "tutti" would set TUTTI_PORT. */}}
      {{- with $pod.serviceAccountName }}
      serviceAccountName: {{ quote . }}
      {{- end }}
      {{- with $.Values.image.pullSecrets }}
      imagePullSecrets: {{ toJson . }}
      {{- end }}
      securityContext: {{ toJson $pod.podSecurityContext }}
      {{- include "tutti.placement" $this | indent 6 }}
      containers:
        - name: tutti
          image: {{ include "tutti.image" $this | quote }}
          {{- with $.Values.image.pullPolicy }}
          imagePullPolicy: {{ . }}
          {{- end }}
          {{- if $isGateway }}
          args: [tutti, {{ $pod.imageName }}]
          ports:
            - {name: http, containerPort: 8000}
            - {name: grpc, containerPort: 50051}
            {{- with $.Values.webrtc }}{{ if .enabled }}
            - {name: media, containerPort: {{ .port }}, hostPort: {{ .port }}, protocol: UDP}
            {{- end }}{{ end }}
          {{- /* A draining gateway rejects new requests, so wait until the Service stops routing to it. */}}
          lifecycle: {preStop: {exec: {command: [sleep, "5"]}}}
          {{- else }}
          {{- /* The flag would override the variable. */}}
          {{- $loadsLate := and (eq $role "diffusion") (not (hasKey $pod.settings "TUTTI_BACKGROUND")) }}
          args: [tutti, stage, {{ $role }}{{ if $loadsLate }}, --background{{ end }}]
          ports:
            - {name: grpc, containerPort: 50060}
            - {name: metrics, containerPort: 9400}
          {{- end }}
          envFrom: {{ prepend $pod.extraEnvFrom (dict "configMapRef" (dict "name" (include "tutti.name" (list $ "settings")))) | toJson }}
          env: {{- include "tutti.env" $this | indent 12 }}
          {{- include "tutti.probes" $this | nindent 10 }}
          resources: {{ toJson $resources }}
          securityContext: {{ toJson $pod.securityContext }}
      {{- if or $volumes $pod.extraVolumes }}
          volumeMounts:
            {{- range concat $volumes $pod.extraVolumeMounts }}
            - {{ omit . "source" | toJson }}
            {{- end }}
      volumes:
        {{- range concat $volumes $pod.extraVolumes }}
        - {{ merge (omit . "source" "mountPath" "readOnly") (.source | default dict) | toJson }}
        {{- end }}
      {{- end }}
{{- end }}
