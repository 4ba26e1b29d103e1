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

x-health: &health
  interval: 10s
  timeout: 10s
  retries: 3
  start_period: 2h # For a first download. The first success ends it.

x-process-settings: &process-settings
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
  HF_ENDPOINT:
  HF_HUB_OFFLINE:
  HF_TOKEN:
  TUTTI_ASR_FULL_WINDOW:
  TUTTI_ASR_MODEL:
  TUTTI_AUDIO_ENCODER:
  TUTTI_CODEC_MODEL:
  TUTTI_DTYPE:
  TUTTI_ENFORCE_EAGER:
  TUTTI_GPU_MEMORY_UTILIZATION:
  TUTTI_IMAGE_MODEL:
  TUTTI_IMAGE_OFFLOAD:
  TUTTI_KV_CACHE_MEMORY_BYTES:
  TUTTI_LIMIT_MM_PER_PROMPT:
  TUTTI_MAX_IMAGE_PIXELS:
  TUTTI_MAX_MODEL_LEN:
  TUTTI_MAX_NUM_BATCHED_TOKENS:
  TUTTI_MEDIA_CACHE_BYTES:
  TUTTI_QUANTIZATION:
  TUTTI_SERVED_MODEL_NAME:
  TUTTI_SPEAKER_MODEL:
  TUTTI_TEXT_ONLY:
  TUTTI_TRUE_CFG_SCALE:
  TUTTI_TTS_MODEL:
  TUTTI_VAE_USE_TILING:
  TUTTI_VISION_ENCODER:
  TUTTI_VISION_MODEL:
  TUTTI_VOICE:
  TUTTI_WEIGHT_CACHE_BYTES:
  TUTTI_WEIGHT_CACHE_DIR:

services:
  gateway:
    <<: *tutti
    image: tutti-gateway:cpu
    build: {<<: *build, dockerfile: gateway/Dockerfile}
    command: [tutti, gateway]
    volumes: ["${TUTTI_MODELS:-models}:/models"] # For the model of semantic_vad.
    environment:
      <<: *process-settings
      HF_ENDPOINT:
      HF_HUB_OFFLINE:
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
      TUTTI_MAX_NUM_SEQS: ${TUTTI_THINKER_MAX_NUM_SEQS:-${TUTTI_MAX_NUM_SEQS:-}}
      TUTTI_THREADS: ${TUTTI_THINKER_THREADS:-${TUTTI_THREADS:-}}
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
      TUTTI_MAX_NUM_SEQS: ${TUTTI_TALKER_MAX_NUM_SEQS:-${TUTTI_MAX_NUM_SEQS:-}}
      TUTTI_THREADS: ${TUTTI_TALKER_THREADS:-${TUTTI_THREADS:-}}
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
      TUTTI_MAX_NUM_SEQS: ${TUTTI_CODE2WAV_MAX_NUM_SEQS:-${TUTTI_MAX_NUM_SEQS:-}}
      TUTTI_THREADS: ${TUTTI_CODE2WAV_THREADS:-${TUTTI_THREADS:-}}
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
      TUTTI_MAX_NUM_SEQS: ${TUTTI_DIFFUSION_MAX_NUM_SEQS:-${TUTTI_MAX_NUM_SEQS:-}}
      TUTTI_THREADS: ${TUTTI_DIFFUSION_THREADS:-${TUTTI_THREADS:-}}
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
      TUTTI_MAX_NUM_SEQS: ${TUTTI_VISION_MAX_NUM_SEQS:-}
      TUTTI_THREADS: ${TUTTI_VISION_THREADS:-${TUTTI_THREADS:-}}
      # These are sized for the main model.
      TUTTI_GPU_MEMORY_UTILIZATION: ""
      TUTTI_KV_CACHE_MEMORY_BYTES: ""
      TUTTI_MAX_MODEL_LEN: ""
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
