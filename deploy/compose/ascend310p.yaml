# docker compose -f compose.yaml -f deploy/compose/ascend310p.yaml up
# An Atlas 300I Duo has two chips: one for the thinker and one for diffusion. The speech stages use the CPU.
x-ascend: &ascend
  extends: {file: deploy/compose/ascend-driver.yaml, service: stage}
  build:
    args:
      BASE_IMAGE: ${ASCEND_BASE_IMAGE:-ascendai/cann:9.1.0-310p-ubuntu22.04-py3.12}
      DEVICE: ascend310p

services:
  thinker:
    <<: *ascend
    image: tutti-thinker:ascend310p
    devices: ["/dev/davinci${TUTTI_THINKER_CHIP:-0}"]
    environment:
      TUTTI_DEVICE: ${TUTTI_THINKER_DEVICE:-${TUTTI_DEVICE:-ascend310p}}

  talker:
    <<: *ascend
    image: tutti-talker:ascend310p
    devices: ["/dev/davinci${TUTTI_TALKER_CHIP:-1}"]
    environment:
      TUTTI_DEVICE: ${TUTTI_TALKER_DEVICE:-cpu}

  code2wav:
    <<: *ascend
    image: tutti-code2wav:ascend310p
    devices: ["/dev/davinci${TUTTI_CODE2WAV_CHIP:-1}"]
    environment:
      TUTTI_DEVICE: ${TUTTI_CODE2WAV_DEVICE:-cpu}

  diffusion:
    <<: *ascend
    image: tutti-diffusion:ascend310p
    devices: ["/dev/davinci${TUTTI_DIFFUSION_CHIP:-1}"]
    environment:
      TUTTI_DEVICE: ${TUTTI_DIFFUSION_DEVICE:-${TUTTI_DEVICE:-ascend310p}}
