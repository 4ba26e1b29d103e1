# docker compose -f compose.yaml -f deploy/compose/cuda-2gpu.yaml up
# Two GPUs: one for the thinker, and one that the other stages divide by their sizes.
services:
  thinker:
    extends: {file: deploy/compose/cuda.yaml, service: thinker}
    environment:
      TUTTI_DEVICE: ${TUTTI_THINKER_DEVICE:-cuda:0}
      TUTTI_SHARES_CARD_WITH: none

  talker:
    extends: {file: deploy/compose/cuda.yaml, service: talker}
    environment:
      TUTTI_DEVICE: ${TUTTI_TALKER_DEVICE:-cuda:1}
      TUTTI_SHARES_CARD_WITH: talker,code2wav,diffusion,vision${TUTTI_TALKER_GPU_MEMORY_UTILIZATION:+,none}

  code2wav:
    extends: {file: deploy/compose/cuda.yaml, service: code2wav}
    environment:
      TUTTI_DEVICE: ${TUTTI_CODE2WAV_DEVICE:-cuda:1}
      TUTTI_SHARES_CARD_WITH: talker,code2wav,diffusion,vision${TUTTI_CODE2WAV_GPU_MEMORY_UTILIZATION:+,none}

  diffusion:
    extends: {file: deploy/compose/cuda.yaml, service: diffusion}
    environment:
      TUTTI_DEVICE: ${TUTTI_DIFFUSION_DEVICE:-cuda:1}
      TUTTI_SHARES_CARD_WITH: talker,code2wav,diffusion,vision${TUTTI_DIFFUSION_GPU_MEMORY_UTILIZATION:+,none}

  vision:
    extends: {file: deploy/compose/cuda.yaml, service: vision}
    environment:
      TUTTI_DEVICE: ${TUTTI_VISION_DEVICE:-cuda:1}
      TUTTI_SHARES_CARD_WITH: talker,code2wav,diffusion,vision${TUTTI_VISION_GPU_MEMORY_UTILIZATION:+,none}
