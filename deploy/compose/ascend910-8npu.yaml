# docker compose -f compose.yaml -f deploy/compose/ascend910-8npu.yaml up
# Eight 910s: two thinkers of two chips each, which Qwen3-Omni needs, two talkers, code2wav and diffusion.
# `--scale` would give all replicas the same chips. So each is a service, with its stage's name as a DNS alias.
x-ascend: &ascend
  extends: {file: deploy/compose/ascend-driver.yaml, service: stage}
  build:
    args: &arguments
      BASE_IMAGE: ${ASCEND_BASE_IMAGE:-ascendai/cann:9.1.0-910b-ubuntu22.04-py3.12}
      DEVICE: ascend910

services:
  thinker: &thinker
    <<: *ascend
    image: tutti-thinker:ascend910${TUTTI_THINKER_ENGINE:+-}${TUTTI_THINKER_ENGINE:-${TUTTI_ENGINE:+-${TUTTI_ENGINE}}}
    build:
      args:
        <<: *arguments
        ASCEND_INDEX_URL:
        SOC_VERSION:
        ENGINE: ${TUTTI_THINKER_ENGINE:-${TUTTI_ENGINE:-native}}
    devices: [/dev/davinci0, /dev/davinci1]
    environment:
      # A container's chips are numbered from 0.
      TUTTI_DEVICE: ${TUTTI_THINKER_DEVICE:-ascend910:0,ascend910:1}
      TUTTI_SHARES_CARD_WITH: none

  thinker-2:
    <<: *thinker
    extends: {file: deploy/compose/ascend-driver.yaml, service: thinker}
    image: tutti-thinker-2:ascend910${TUTTI_THINKER_ENGINE:+-}${TUTTI_THINKER_ENGINE:-${TUTTI_ENGINE:+-${TUTTI_ENGINE}}}
    devices: [/dev/davinci2, /dev/davinci3]
    networks: {default: {aliases: [thinker]}}

  talker: &talker
    <<: *ascend
    image: tutti-talker:ascend910
    devices: [/dev/davinci4]
    environment:
      TUTTI_DEVICE: ${TUTTI_TALKER_DEVICE:-ascend910}
      TUTTI_SHARES_CARD_WITH: none

  talker-2:
    <<: *talker
    extends: {file: deploy/compose/ascend-driver.yaml, service: talker}
    image: tutti-talker-2:ascend910
    devices: [/dev/davinci5]
    networks: {default: {aliases: [talker]}}

  code2wav:
    <<: *ascend
    image: tutti-code2wav:ascend910
    devices: [/dev/davinci6]
    environment:
      TUTTI_DEVICE: ${TUTTI_CODE2WAV_DEVICE:-ascend910}
      TUTTI_SHARES_CARD_WITH: none

  diffusion:
    <<: *ascend
    image: tutti-diffusion:ascend910
    devices: [/dev/davinci7]
    environment:
      TUTTI_DEVICE: ${TUTTI_DIFFUSION_DEVICE:-ascend910}
      TUTTI_SHARES_CARD_WITH: none
