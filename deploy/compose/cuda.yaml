# docker compose -f compose.yaml -f deploy/compose/cuda.yaml up
# Every stage sees all GPUs, and TUTTI_TALKER_DEVICE=cuda:1 selects one. The memory fractions assume one shared GPU.
x-cuda: &cuda
  build:
    args: {DEVICE: cuda} # torch includes CUDA's libraries, so the base image stays the same.
  shm_size: 1gb
  deploy:
    resources:
      reservations:
        devices:
          - {driver: nvidia, count: all, capabilities: [gpu]}

services:
  thinker:
    <<: *cuda
    image: tutti-thinker:cuda
    environment:
      TUTTI_DEVICE: ${TUTTI_THINKER_DEVICE:-${TUTTI_DEVICE:-cuda}}
      TUTTI_GPU_MEMORY_UTILIZATION: ${TUTTI_THINKER_GPU_MEMORY_UTILIZATION:-0.675}

  talker:
    <<: *cuda
    image: tutti-talker:cuda
    environment:
      TUTTI_DEVICE: ${TUTTI_TALKER_DEVICE:-${TUTTI_DEVICE:-cuda}}
      TUTTI_GPU_MEMORY_UTILIZATION: ${TUTTI_TALKER_GPU_MEMORY_UTILIZATION:-0.135}

  code2wav:
    <<: *cuda
    image: tutti-code2wav:cuda
    environment:
      TUTTI_DEVICE: ${TUTTI_CODE2WAV_DEVICE:-${TUTTI_DEVICE:-cuda}}
      TUTTI_GPU_MEMORY_UTILIZATION: ${TUTTI_CODE2WAV_GPU_MEMORY_UTILIZATION:-0.09}

  diffusion:
    <<: *cuda
    image: tutti-diffusion:cuda
    environment:
      TUTTI_DEVICE: ${TUTTI_DIFFUSION_DEVICE:-${TUTTI_DEVICE:-cuda}}

  vision:
    <<: *cuda
    image: tutti-vision:cuda
    environment:
      TUTTI_DEVICE: ${TUTTI_VISION_DEVICE:-${TUTTI_DEVICE:-cuda}}
