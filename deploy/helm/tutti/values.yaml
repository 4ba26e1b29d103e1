# docs/kubernetes.md explains these, and recipes/ has values for common nodes.

model: compact # A preset, a hub name, or a folder under /models.
device: cpu # cpu, cuda, ascend910 or ascend310p

# Variables for every pod: any TUTTI_<FLAG>, and HF_*, OTEL_* and so on. A change restarts the pods.
settings:
  TUTTI_LOG_FORMAT: json

# Names start with the release's name. Without that they are those of deploy/kubernetes.
prefixNames: true

image:
  registry: "" # Where you pushed the images, such as registry.example/team.
  tagSuffix: "" # A tag is the device, then -vllm if the image has vLLM, then this.
  pullPolicy: ""
  pullSecrets: [] # As {name: my-secret}.

cards:
  resource: "" # The device plugin's name for a card, if it is not the vendor's default.
  # With a spare card, an update starts the new pod first. Without one, it must stop the old pod first.
  spare: false

# A card goes to one container, so stages can share one only if they are in the same container. With cards
# here, the gateway's pod runs `tutti serve`, and the stages have no pods of their own.
singlePod:
  cards: 0
  resources: {requests: {cpu: "4", memory: 16Gi}}

secrets:
  # A Secret with any of the keys TUTTI_API_KEY, HF_TOKEN, MODELSCOPE_API_TOKEN and OTEL_EXPORTER_OTLP_HEADERS.
  existingSecret: ""
  # Or give these two, and the chart makes the Secret.
  apiKey: ""
  hfToken: ""
  stageTls: "" # A Secret with tls.crt, tls.key and ca.crt, for mutual TLS between the gateway and the stages.

# By default each pod downloads its own copy of the model, each time it is created.
modelCache:
  existingClaim: ""
  hostPath: "" # A folder on each node that user 1000 can write to.
  create: false # Create a claim. It outlives the release.
  size: 200Gi
  storageClass: ""
  accessModes: [ReadWriteMany]

# The gateway and each stage take all of these keys too, and override them. Each also takes its own `settings`.
defaults:
  replicas: null # One, or whatever `kubectl scale` has set.
  image: "" # A whole reference, in place of the one that `image` gives.
  extraEnv: []
  extraEnvFrom: []
  extraVolumes: []
  extraVolumeMounts: []
  podAnnotations: {}
  podLabels: {}
  nodeSelector: {}
  affinity: {}
  tolerations: []
  topologySpreadConstraints: []
  priorityClassName: ""
  runtimeClassName: ""
  schedulerName: ""
  serviceAccountName: ""
  terminationGracePeriodSeconds: null # 15 more than TUTTI_DRAIN_SECONDS.
  probes: {} # startupProbe, readinessProbe or livenessProbe, in place of the chart's.
  podSecurityContext:
    runAsNonRoot: true
    fsGroup: 1000
    fsGroupChangePolicy: OnRootMismatch
    seccompProfile: {type: RuntimeDefault}
  securityContext:
    allowPrivilegeEscalation: false
    capabilities: {drop: [ALL]}
  disruptionBudget:
    enabled: true
    maxUnavailable: 1
    minAvailable: null # If set, it replaces maxUnavailable.
  autoscaling:
    enabled: false
    minReplicas: 1
    maxReplicas: 4
    waiting: 2 # The target for requests in each replica's queue.
    running: null # A target for requests in progress. It keeps replicas that are needed but have no queue.
    cpuPercent: 70 # The gateway has no stage's queue, and scales on this.
    # A replica takes minutes to load, so they are added one at a time and kept for long.
    behavior:
      scaleUp: {stabilizationWindowSeconds: 30, policies: [{type: Pods, value: 1, periodSeconds: 120}]}
      scaleDown: {stabilizationWindowSeconds: 900, policies: [{type: Pods, value: 1, periodSeconds: 300}]}

# `cards` is the number for each replica. With 0, or with `device: cpu`, the stage runs on the CPU.
gateway: {resources: {requests: {cpu: 500m, memory: 512Mi}}}
thinker: {enabled: true, cards: 1, resources: {requests: {cpu: "2", memory: 3Gi}}}
talker: {enabled: true, cards: 1, resources: {requests: {cpu: 500m, memory: 1Gi}}}
code2wav: {enabled: true, cards: 1, resources: {requests: {cpu: "1", memory: 1Gi}}}
diffusion: {enabled: true, cards: 1, resources: {requests: {cpu: 500m, memory: 1Gi}}}
# A second thinker, for conversations with pictures or video. It loads its model at first use.
vision: {enabled: true, cards: 0, resources: {requests: {cpu: 500m, memory: 2Gi}}}

# With the address of a Prometheus, KEDA does the autoscaling. Otherwise prometheus-adapter must be installed.
keda:
  prometheusUrl: ""

service:
  type: ClusterIP
  annotations: {}

ingress:
  enabled: false
  className: ""
  host: ""
  grpcHost: ""
  tls: [] # As {secretName: my-certificate, hosts: [tutti.example]}.
  allowAnonymous: false # Publish the API even though it has no key.
  # For ingress-nginx, whose defaults buffer streams, refuse bodies over 1 MiB and end calls idle for 60 s.
  annotations:
    nginx.ingress.kubernetes.io/proxy-buffering: "off"
    nginx.ingress.kubernetes.io/proxy-request-buffering: "off"
    nginx.ingress.kubernetes.io/proxy-body-size: "0" # The gateway has its own limit, and a better error.
    nginx.ingress.kubernetes.io/proxy-read-timeout: "3600"
    nginx.ingress.kubernetes.io/proxy-send-timeout: "3600"
  grpcAnnotations:
    nginx.ingress.kubernetes.io/backend-protocol: GRPC

# Only the gateway may call a stage.
networkPolicy:
  enabled: true
  metricsFrom: [{namespaceSelector: {}}] # Who may read a stage's metrics: any pod in the cluster.

# Each gateway takes this UDP port on its node, for the media of WebRTC calls.
webrtc:
  enabled: false
  port: 50000

monitoring:
  podMonitor: false # These two need the Prometheus Operator.
  prometheusRule: false
  labels: {} # Those that your Prometheus selects them by.
  interval: 15s
  dashboard: false # A ConfigMap for Grafana's sidecar.
