# docker compose -f compose.yaml -f deploy/compose/cuda.yaml up
# One GPU, which the stages divide by their sizes. They see all GPUs, so TUTTI_TALKER_DEVICE=cuda:1 moves one.
x-cuda: &cuda
  build:
    args: {DEVICE: cuda} # torch includes CUDA's libraries, so the base image stays the same.
  shm_size: 1gb
  deploy:
    resources:
      reservations:
        devices:
          - {driver: nvidia, count: all, capabilities: [gpu]}

# TUTTI_GPU_MEMORY_UTILIZATION is the share of all the stages on a GPU together.
# A stage's own share is for it alone, which `none` says.
services:
  thinker:
    <<: *cuda
    image: tutti-thinker:cuda${TUTTI_THINKER_ENGINE:+-}${TUTTI_THINKER_ENGINE:-${TUTTI_ENGINE:+-${TUTTI_ENGINE}}}
    build:
      args:
        DEVICE: cuda
        ENGINE: ${TUTTI_THINKER_ENGINE:-${TUTTI_ENGINE:-native}}
    shm_size: 16gb # An upper limit. vLLM's workers exchange tensors there.
    environment:
      TUTTI_DEVICE: ${TUTTI_THINKER_DEVICE:-${TUTTI_DEVICE:-cuda}}
      TUTTI_SHARES_CARD_WITH: ${TUTTI_SHARES_CARD_WITH:-auto${TUTTI_THINKER_GPU_MEMORY_UTILIZATION:+,none}}

  talker:
    <<: *cuda
    image: tutti-talker:cuda
    environment:
      TUTTI_DEVICE: ${TUTTI_TALKER_DEVICE:-${TUTTI_DEVICE:-cuda}}
      TUTTI_SHARES_CARD_WITH: ${TUTTI_SHARES_CARD_WITH:-auto${TUTTI_TALKER_GPU_MEMORY_UTILIZATION:+,none}}

  code2wav:
    <<: *cuda
    image: tutti-code2wav:cuda
    environment:
      TUTTI_DEVICE: ${TUTTI_CODE2WAV_DEVICE:-${TUTTI_DEVICE:-cuda}}
      TUTTI_SHARES_CARD_WITH: ${TUTTI_SHARES_CARD_WITH:-auto${TUTTI_CODE2WAV_GPU_MEMORY_UTILIZATION:+,none}}

  diffusion:
    <<: *cuda
    image: tutti-diffusion:cuda
    environment:
      TUTTI_DEVICE: ${TUTTI_DIFFUSION_DEVICE:-${TUTTI_DEVICE:-cuda}}
      TUTTI_SHARES_CARD_WITH: ${TUTTI_SHARES_CARD_WITH:-auto${TUTTI_DIFFUSION_GPU_MEMORY_UTILIZATION:+,none}}

  vision:
    <<: *cuda
    image: tutti-vision:cuda
    environment:
      TUTTI_DEVICE: ${TUTTI_VISION_DEVICE:-${TUTTI_DEVICE:-cuda}}
      TUTTI_GPU_MEMORY_UTILIZATION: ${TUTTI_VISION_GPU_MEMORY_UTILIZATION:-${TUTTI_GPU_MEMORY_UTILIZATION:-}}
      TUTTI_SHARES_CARD_WITH: ${TUTTI_SHARES_CARD_WITH:-auto${TUTTI_VISION_GPU_MEMORY_UTILIZATION:+,none}}
