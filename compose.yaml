# `docker compose up` serves the default model on a CPU: the API on port 8000, and Grafana on 3000.
# docs/deployment.md lists the variables. A variable with no value here comes from the shell or from .env.
name: tutti

x-service: &service
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  logging:
    driver: json-file
    options: {max-size: 20m, max-file: "5"}

x-tutti: &tutti
  <<: *service
  pull_policy: never # Built here, and published nowhere.
  init: true
  # An upper limit: a service exits once its replies have ended, or after TUTTI_DRAIN_SECONDS.
  stop_grace_period: ${TUTTI_STOP_GRACE:-130s}

x-build: &build
  context: .
  args:
    BASE_IMAGE:
    APT_MIRROR:
    PIP_INDEX_URL:
    PIP_TRUSTED_HOST:
    TORCH_INDEX_URL:

x-health: &health
  interval: 10s
  timeout: 10s
  retries: 3
  start_period: 2h # For a first download. The first success ends it.

x-tracing: &tracing
  OTEL_ATTRIBUTE_COUNT_LIMIT:
  OTEL_ATTRIBUTE_VALUE_LENGTH_LIMIT:
  OTEL_BSP_EXPORT_TIMEOUT:
  OTEL_BSP_MAX_EXPORT_BATCH_SIZE:
  OTEL_BSP_MAX_QUEUE_SIZE:
  OTEL_BSP_SCHEDULE_DELAY:
  OTEL_EXPORTER_OTLP_CERTIFICATE:
  OTEL_EXPORTER_OTLP_CLIENT_CERTIFICATE:
  OTEL_EXPORTER_OTLP_CLIENT_KEY:
  OTEL_EXPORTER_OTLP_COMPRESSION:
  OTEL_EXPORTER_OTLP_ENDPOINT:
  OTEL_EXPORTER_OTLP_HEADERS:
  OTEL_EXPORTER_OTLP_INSECURE:
  OTEL_EXPORTER_OTLP_PROTOCOL:
  OTEL_EXPORTER_OTLP_TIMEOUT:
  OTEL_EXPORTER_OTLP_TRACES_CERTIFICATE:
  OTEL_EXPORTER_OTLP_TRACES_CLIENT_CERTIFICATE:
  OTEL_EXPORTER_OTLP_TRACES_CLIENT_KEY:
  OTEL_EXPORTER_OTLP_TRACES_COMPRESSION:
  OTEL_EXPORTER_OTLP_TRACES_ENDPOINT:
  OTEL_EXPORTER_OTLP_TRACES_HEADERS:
  OTEL_EXPORTER_OTLP_TRACES_INSECURE:
  OTEL_EXPORTER_OTLP_TRACES_PROTOCOL:
  OTEL_EXPORTER_OTLP_TRACES_TIMEOUT:
  OTEL_PROPAGATORS:
  OTEL_RESOURCE_ATTRIBUTES:
  OTEL_SDK_DISABLED:
  OTEL_SERVICE_NAME:
  OTEL_SPAN_ATTRIBUTE_COUNT_LIMIT:
  OTEL_SPAN_ATTRIBUTE_VALUE_LENGTH_LIMIT:
  OTEL_SPAN_EVENT_COUNT_LIMIT:
  OTEL_SPAN_LINK_COUNT_LIMIT:
  OTEL_TRACES_EXPORTER:
  OTEL_TRACES_SAMPLER:
  OTEL_TRACES_SAMPLER_ARG:

x-process-settings: &process-settings
  <<: *tracing
  HF_ENDPOINT:
  HF_HUB_OFFLINE:
  MODELSCOPE_API_TOKEN:
  MODELSCOPE_ENDPOINT:
  TUTTI_MODELSCOPE_NAMES:
  TUTTI_USE_MODELSCOPE:
  VLLM_USE_MODELSCOPE:
  TUTTI_HOST: 0.0.0.0
  TUTTI_DRAIN_SECONDS:
  TUTTI_LOG_FORMAT: ${TUTTI_LOG_FORMAT:-json}
  TUTTI_DISABLE_LOG_REQUESTS:
  TUTTI_STAGE_SSL_CA_CERTS:
  TUTTI_STAGE_SSL_CERTFILE:
  TUTTI_STAGE_SSL_KEYFILE:

x-stage: &stage
  <<: *tutti
  volumes: ["${TUTTI_MODELS:-models}:/models"]

x-stage-settings: &stage-settings
  <<: *process-settings
  TUTTI_METRICS_PORT: "9400"
  HF_TOKEN:
  TUTTI_ASR_FULL_WINDOW:
  TUTTI_ASR_MODEL:
  TUTTI_AUDIO_ENCODER:
  TUTTI_CODEC_MODEL:
  TUTTI_IMAGE_MODEL:
  TUTTI_IMAGE_OFFLOAD:
  TUTTI_LIMIT_MM_PER_PROMPT:
  TUTTI_MAX_IMAGE_PIXELS:
  TUTTI_MAX_INPUT_PIXELS:
  TUTTI_MEDIA_CACHE_BYTES:
  TUTTI_SERVED_MODEL_NAME:
  TUTTI_SHARES_CARD_WITH:
  TUTTI_SPEAKER_MODEL:
  TUTTI_TEXT_ONLY:
  TUTTI_TRUE_CFG_SCALE:
  TUTTI_TTS_MODEL:
  TUTTI_VAE_USE_TILING:
  TUTTI_VISION_ENCODER:
  TUTTI_VISION_MODEL:
  TUTTI_VOICE:

services:
  gateway:
    <<: *tutti
    image: tutti-gateway:cpu
    build: {<<: *build, dockerfile: gateway/Dockerfile}
    command: [tutti, gateway]
    volumes: ["${TUTTI_MODELS:-models}:/models"] # For the model of semantic_vad.
    environment:
      <<: *process-settings
      TUTTI_GRPC_PORT: "50051"
      # A service's name has one DNS record for each replica. An empty variable leaves the stage out.
      TUTTI_THINKER: ${TUTTI_THINKER-thinker:50061}
      TUTTI_TALKER: ${TUTTI_TALKER-talker:50062}
      TUTTI_CODE2WAV: ${TUTTI_CODE2WAV-code2wav:50063}
      TUTTI_DIFFUSION: ${TUTTI_DIFFUSION-diffusion:50064}
      TUTTI_VISION: ${TUTTI_VISION-vision:50065}
      TUTTI_ALLOW_PRIVATE_MEDIA_URLS:
      TUTTI_ALLOWED_MEDIA_DIR:
      TUTTI_ALLOWED_ORIGINS:
      TUTTI_API_KEY:
      TUTTI_CLIENT_TIMEOUT_SECONDS:
      TUTTI_DEFAULT_MODALITIES:
      TUTTI_MAX_CONCURRENT_REQUESTS:
      TUTTI_MAX_QUEUE_SECONDS:
      TUTTI_MAX_QUEUED_REQUESTS:
      TUTTI_REQUIRED_MODELS:
      TUTTI_SSL_CERTFILE:
      TUTTI_SSL_KEYFILE:
      TUTTI_TURN_MODEL:
      TUTTI_VOICE_MAP:
      # A call's answer names this address and port, so they are those on the host.
      TUTTI_WEBRTC_ADDRESS: ${TUTTI_WEBRTC_ADDRESS:-${TUTTI_HOST:-127.0.0.1}}
      TUTTI_WEBRTC_PORTS: ${TUTTI_WEBRTC_PORTS:-${TUTTI_PORT:-8000}}
      TUTTI_WEBRTC_STUN_SERVER:
    ports:
      - ${TUTTI_HOST:-127.0.0.1}:${TUTTI_PORT:-8000}:8000
      - ${TUTTI_HOST:-127.0.0.1}:${TUTTI_GRPC_PORT:-50051}:50051
      - ${TUTTI_HOST:-127.0.0.1}:${TUTTI_WEBRTC_PORTS:-${TUTTI_PORT:-8000}}:${TUTTI_WEBRTC_PORTS:-${TUTTI_PORT:-8000}}/udp
    healthcheck:
      <<: *health
      test: [CMD, python, -m, tutti_gateway.probe, "127.0.0.1:8000"]

  thinker:
    <<: *stage
    image: tutti-thinker:cpu
    build: {<<: *build, dockerfile: services/thinker/Dockerfile}
    command: [tutti, stage, thinker]
    environment:
      <<: *stage-settings
      TUTTI_MODEL: ${TUTTI_THINKER_MODEL:-${TUTTI_MODEL:-compact}}
      TUTTI_DEVICE: ${TUTTI_THINKER_DEVICE:-${TUTTI_DEVICE:-cpu}}
      TUTTI_DTYPE: ${TUTTI_THINKER_DTYPE:-${TUTTI_DTYPE:-}}
      TUTTI_ENFORCE_EAGER: ${TUTTI_THINKER_ENFORCE_EAGER:-${TUTTI_ENFORCE_EAGER:-}}
      TUTTI_ENGINE: ${TUTTI_THINKER_ENGINE:-${TUTTI_ENGINE:-}}
      TUTTI_ENGINE_ARGS: ${TUTTI_THINKER_ENGINE_ARGS:-${TUTTI_ENGINE_ARGS:-}}
      TUTTI_GPU_MEMORY_UTILIZATION: ${TUTTI_THINKER_GPU_MEMORY_UTILIZATION:-${TUTTI_GPU_MEMORY_UTILIZATION:-}}
      TUTTI_KV_CACHE_MEMORY_BYTES: ${TUTTI_THINKER_KV_CACHE_MEMORY_BYTES:-${TUTTI_KV_CACHE_MEMORY_BYTES:-}}
      TUTTI_MAX_MODEL_LEN: ${TUTTI_THINKER_MAX_MODEL_LEN:-${TUTTI_MAX_MODEL_LEN:-}}
      TUTTI_MAX_NUM_BATCHED_TOKENS: ${TUTTI_THINKER_MAX_NUM_BATCHED_TOKENS:-${TUTTI_MAX_NUM_BATCHED_TOKENS:-}}
      TUTTI_MAX_NUM_SEQS: ${TUTTI_THINKER_MAX_NUM_SEQS:-${TUTTI_MAX_NUM_SEQS:-}}
      TUTTI_QUANTIZATION: ${TUTTI_THINKER_QUANTIZATION:-${TUTTI_QUANTIZATION:-}}
      TUTTI_TENSOR_PARALLEL_SIZE: ${TUTTI_THINKER_TENSOR_PARALLEL_SIZE:-${TUTTI_TENSOR_PARALLEL_SIZE:-}}
      TUTTI_THREADS: ${TUTTI_THINKER_THREADS:-${TUTTI_THREADS:-}}
      TUTTI_WEIGHT_CACHE_BYTES: ${TUTTI_THINKER_WEIGHT_CACHE_BYTES:-${TUTTI_WEIGHT_CACHE_BYTES:-}}
      TUTTI_WEIGHT_CACHE_DIR: ${TUTTI_THINKER_WEIGHT_CACHE_DIR:-${TUTTI_WEIGHT_CACHE_DIR:-}}
    healthcheck:
      <<: *health
      test: [CMD, python, -m, tutti.probe, "127.0.0.1:50061"]

  talker:
    <<: *stage
    image: tutti-talker:cpu
    build: {<<: *build, dockerfile: services/talker/Dockerfile}
    command: [tutti, stage, talker]
    environment:
      <<: *stage-settings
      TUTTI_MODEL: ${TUTTI_TALKER_MODEL:-${TUTTI_MODEL:-compact}}
      TUTTI_DEVICE: ${TUTTI_TALKER_DEVICE:-${TUTTI_DEVICE:-cpu}}
      TUTTI_DTYPE: ${TUTTI_TALKER_DTYPE:-${TUTTI_DTYPE:-}}
      TUTTI_ENFORCE_EAGER: ${TUTTI_TALKER_ENFORCE_EAGER:-${TUTTI_ENFORCE_EAGER:-}}
      TUTTI_ENGINE: ${TUTTI_TALKER_ENGINE:-${TUTTI_ENGINE:-}}
      TUTTI_ENGINE_ARGS: ${TUTTI_TALKER_ENGINE_ARGS:-${TUTTI_ENGINE_ARGS:-}}
      TUTTI_GPU_MEMORY_UTILIZATION: ${TUTTI_TALKER_GPU_MEMORY_UTILIZATION:-${TUTTI_GPU_MEMORY_UTILIZATION:-}}
      TUTTI_KV_CACHE_MEMORY_BYTES: ${TUTTI_TALKER_KV_CACHE_MEMORY_BYTES:-${TUTTI_KV_CACHE_MEMORY_BYTES:-}}
      TUTTI_MAX_MODEL_LEN: ${TUTTI_TALKER_MAX_MODEL_LEN:-${TUTTI_MAX_MODEL_LEN:-}}
      TUTTI_MAX_NUM_BATCHED_TOKENS: ${TUTTI_TALKER_MAX_NUM_BATCHED_TOKENS:-${TUTTI_MAX_NUM_BATCHED_TOKENS:-}}
      TUTTI_MAX_NUM_SEQS: ${TUTTI_TALKER_MAX_NUM_SEQS:-${TUTTI_MAX_NUM_SEQS:-}}
      TUTTI_QUANTIZATION: ${TUTTI_TALKER_QUANTIZATION:-${TUTTI_QUANTIZATION:-}}
      TUTTI_TENSOR_PARALLEL_SIZE: ${TUTTI_TALKER_TENSOR_PARALLEL_SIZE:-${TUTTI_TENSOR_PARALLEL_SIZE:-}}
      TUTTI_THREADS: ${TUTTI_TALKER_THREADS:-${TUTTI_THREADS:-}}
      TUTTI_WEIGHT_CACHE_BYTES: ${TUTTI_TALKER_WEIGHT_CACHE_BYTES:-${TUTTI_WEIGHT_CACHE_BYTES:-}}
      TUTTI_WEIGHT_CACHE_DIR: ${TUTTI_TALKER_WEIGHT_CACHE_DIR:-${TUTTI_WEIGHT_CACHE_DIR:-}}
    healthcheck:
      <<: *health
      test: [CMD, python, -m, tutti.probe, "127.0.0.1:50062"]

  code2wav:
    <<: *stage
    image: tutti-code2wav:cpu
    build: {<<: *build, dockerfile: services/code2wav/Dockerfile}
    command: [tutti, stage, code2wav]
    environment:
      <<: *stage-settings
      TUTTI_MODEL: ${TUTTI_CODE2WAV_MODEL:-${TUTTI_MODEL:-compact}}
      TUTTI_DEVICE: ${TUTTI_CODE2WAV_DEVICE:-${TUTTI_DEVICE:-cpu}}
      TUTTI_DTYPE: ${TUTTI_CODE2WAV_DTYPE:-} # The common one would change the sound of Qwen2.5-Omni.
      TUTTI_ENFORCE_EAGER: ${TUTTI_CODE2WAV_ENFORCE_EAGER:-${TUTTI_ENFORCE_EAGER:-}}
      TUTTI_ENGINE: ${TUTTI_CODE2WAV_ENGINE:-${TUTTI_ENGINE:-}}
      TUTTI_ENGINE_ARGS: ${TUTTI_CODE2WAV_ENGINE_ARGS:-${TUTTI_ENGINE_ARGS:-}}
      TUTTI_GPU_MEMORY_UTILIZATION: ${TUTTI_CODE2WAV_GPU_MEMORY_UTILIZATION:-${TUTTI_GPU_MEMORY_UTILIZATION:-}}
      TUTTI_KV_CACHE_MEMORY_BYTES: ${TUTTI_CODE2WAV_KV_CACHE_MEMORY_BYTES:-${TUTTI_KV_CACHE_MEMORY_BYTES:-}}
      TUTTI_MAX_MODEL_LEN: ${TUTTI_CODE2WAV_MAX_MODEL_LEN:-${TUTTI_MAX_MODEL_LEN:-}}
      TUTTI_MAX_NUM_BATCHED_TOKENS: ${TUTTI_CODE2WAV_MAX_NUM_BATCHED_TOKENS:-${TUTTI_MAX_NUM_BATCHED_TOKENS:-}}
      TUTTI_MAX_NUM_SEQS: ${TUTTI_CODE2WAV_MAX_NUM_SEQS:-${TUTTI_MAX_NUM_SEQS:-}}
      TUTTI_QUANTIZATION: ${TUTTI_CODE2WAV_QUANTIZATION:-${TUTTI_QUANTIZATION:-}}
      TUTTI_TENSOR_PARALLEL_SIZE: ${TUTTI_CODE2WAV_TENSOR_PARALLEL_SIZE:-${TUTTI_TENSOR_PARALLEL_SIZE:-}}
      TUTTI_THREADS: ${TUTTI_CODE2WAV_THREADS:-${TUTTI_THREADS:-}}
      TUTTI_WEIGHT_CACHE_BYTES: ${TUTTI_CODE2WAV_WEIGHT_CACHE_BYTES:-${TUTTI_WEIGHT_CACHE_BYTES:-}}
      TUTTI_WEIGHT_CACHE_DIR: ${TUTTI_CODE2WAV_WEIGHT_CACHE_DIR:-${TUTTI_WEIGHT_CACHE_DIR:-}}
    healthcheck:
      <<: *health
      test: [CMD, python, -m, tutti.probe, "127.0.0.1:50063"]

  diffusion:
    <<: *stage
    image: tutti-diffusion:cpu
    build: {<<: *build, dockerfile: services/diffusion/Dockerfile}
    command: [tutti, stage, diffusion]
    environment:
      <<: *stage-settings
      TUTTI_MODEL: ${TUTTI_DIFFUSION_MODEL:-${TUTTI_MODEL:-compact}}
      TUTTI_DEVICE: ${TUTTI_DIFFUSION_DEVICE:-${TUTTI_DEVICE:-cpu}}
      TUTTI_DTYPE: ${TUTTI_DIFFUSION_DTYPE:-${TUTTI_DTYPE:-}}
      TUTTI_ENFORCE_EAGER: ${TUTTI_DIFFUSION_ENFORCE_EAGER:-${TUTTI_ENFORCE_EAGER:-}}
      TUTTI_ENGINE: ${TUTTI_DIFFUSION_ENGINE:-${TUTTI_ENGINE:-}}
      TUTTI_ENGINE_ARGS: ${TUTTI_DIFFUSION_ENGINE_ARGS:-${TUTTI_ENGINE_ARGS:-}}
      TUTTI_GPU_MEMORY_UTILIZATION: ${TUTTI_DIFFUSION_GPU_MEMORY_UTILIZATION:-${TUTTI_GPU_MEMORY_UTILIZATION:-}}
      TUTTI_KV_CACHE_MEMORY_BYTES: ${TUTTI_DIFFUSION_KV_CACHE_MEMORY_BYTES:-${TUTTI_KV_CACHE_MEMORY_BYTES:-}}
      TUTTI_MAX_MODEL_LEN: ${TUTTI_DIFFUSION_MAX_MODEL_LEN:-${TUTTI_MAX_MODEL_LEN:-}}
      TUTTI_MAX_NUM_BATCHED_TOKENS: ${TUTTI_DIFFUSION_MAX_NUM_BATCHED_TOKENS:-${TUTTI_MAX_NUM_BATCHED_TOKENS:-}}
      TUTTI_MAX_NUM_SEQS: ${TUTTI_DIFFUSION_MAX_NUM_SEQS:-${TUTTI_MAX_NUM_SEQS:-}}
      TUTTI_QUANTIZATION: ${TUTTI_DIFFUSION_QUANTIZATION:-${TUTTI_QUANTIZATION:-}}
      TUTTI_TENSOR_PARALLEL_SIZE: ${TUTTI_DIFFUSION_TENSOR_PARALLEL_SIZE:-${TUTTI_TENSOR_PARALLEL_SIZE:-}}
      TUTTI_THREADS: ${TUTTI_DIFFUSION_THREADS:-${TUTTI_THREADS:-}}
      TUTTI_WEIGHT_CACHE_BYTES: ${TUTTI_DIFFUSION_WEIGHT_CACHE_BYTES:-${TUTTI_WEIGHT_CACHE_BYTES:-}}
      TUTTI_WEIGHT_CACHE_DIR: ${TUTTI_DIFFUSION_WEIGHT_CACHE_DIR:-${TUTTI_WEIGHT_CACHE_DIR:-}}
      TUTTI_BACKGROUND: ${TUTTI_BACKGROUND:-true} # Download and load at the first image request.
    healthcheck:
      <<: *health
      test: [CMD, python, -m, tutti.probe, "127.0.0.1:50064"]

  # A second thinker, for conversations with pictures or video. It downloads and loads its model at first use.
  vision:
    <<: *stage
    image: tutti-vision:cpu
    build: {<<: *build, dockerfile: services/thinker/Dockerfile}
    command: [tutti, stage, vision]
    environment:
      <<: *stage-settings
      TUTTI_MODEL: ${TUTTI_MODEL:-compact}
      TUTTI_DEVICE: ${TUTTI_VISION_DEVICE:-cpu}
      TUTTI_DTYPE: ${TUTTI_VISION_DTYPE:-${TUTTI_DTYPE:-}}
      TUTTI_ENFORCE_EAGER: ${TUTTI_VISION_ENFORCE_EAGER:-${TUTTI_ENFORCE_EAGER:-}}
      TUTTI_QUANTIZATION: ${TUTTI_VISION_QUANTIZATION:-${TUTTI_QUANTIZATION:-}}
      TUTTI_THREADS: ${TUTTI_VISION_THREADS:-${TUTTI_THREADS:-}}
      TUTTI_WEIGHT_CACHE_BYTES: ${TUTTI_VISION_WEIGHT_CACHE_BYTES:-${TUTTI_WEIGHT_CACHE_BYTES:-}}
      TUTTI_WEIGHT_CACHE_DIR: ${TUTTI_VISION_WEIGHT_CACHE_DIR:-${TUTTI_WEIGHT_CACHE_DIR:-}}
      # The common values of these are for the main model.
      TUTTI_ENGINE: ${TUTTI_VISION_ENGINE:-}
      TUTTI_ENGINE_ARGS: ${TUTTI_VISION_ENGINE_ARGS:-}
      TUTTI_GPU_MEMORY_UTILIZATION: ${TUTTI_VISION_GPU_MEMORY_UTILIZATION:-}
      TUTTI_KV_CACHE_MEMORY_BYTES: ${TUTTI_VISION_KV_CACHE_MEMORY_BYTES:-}
      TUTTI_MAX_MODEL_LEN: ${TUTTI_VISION_MAX_MODEL_LEN:-}
      TUTTI_MAX_NUM_BATCHED_TOKENS: ${TUTTI_VISION_MAX_NUM_BATCHED_TOKENS:-}
      TUTTI_MAX_NUM_SEQS: ${TUTTI_VISION_MAX_NUM_SEQS:-}
      TUTTI_TENSOR_PARALLEL_SIZE: ${TUTTI_VISION_TENSOR_PARALLEL_SIZE:-}
    healthcheck:
      <<: *health
      test: [CMD, python, -m, tutti.probe, "127.0.0.1:50065"]

  prometheus:
    <<: *service
    image: ${PROMETHEUS_IMAGE:-prom/prometheus:v3.5.0}
    volumes:
      - ./deploy/prometheus:/etc/prometheus:ro,z
      - prometheus:/prometheus
    healthcheck:
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:9090/-/ready"]
      interval: 10s
      start_period: 1m

  grafana:
    <<: *service
    image: ${GRAFANA_IMAGE:-grafana/grafana:12.2.0}
    env_file: deploy/grafana/settings.env
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:-admin}
    ports: ["${GRAFANA_HOST:-127.0.0.1}:${GRAFANA_PORT:-3000}:3000"]
    volumes:
      - ./deploy/grafana/datasources:/etc/grafana/provisioning/datasources:ro,z
      - ./deploy/grafana/dashboards:/etc/grafana/provisioning/dashboards:ro,z
      - grafana:/var/lib/grafana
    healthcheck:
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:3000/api/health"]
      interval: 10s
      start_period: 2m

volumes:
  models:
  prometheus:
  grafana:
