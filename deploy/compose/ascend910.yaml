# docker compose -f compose.yaml -f deploy/compose/ascend910.yaml up
# Four 910s. Only one container can use a chip at a time, so each stage has its own chip.
x-ascend: &ascend
  extends: {file: deploy/compose/ascend-driver.yaml, service: stage}
  build:
    args: &arguments
      BASE_IMAGE: ${ASCEND_BASE_IMAGE:-ascendai/cann:9.1.0-910b-ubuntu22.04-py3.12}
      DEVICE: ascend910

services:
  thinker:
    <<: *ascend
    image: tutti-thinker:ascend910${TUTTI_THINKER_ENGINE:+-}${TUTTI_THINKER_ENGINE:-${TUTTI_ENGINE:+-${TUTTI_ENGINE}}}
    build:
      args:
        <<: *arguments
        ASCEND_INDEX_URL:
        SOC_VERSION:
        ENGINE: ${TUTTI_THINKER_ENGINE:-${TUTTI_ENGINE:-native}}
    devices: ["/dev/davinci${TUTTI_THINKER_CHIP:-0}"]
    environment:
      TUTTI_DEVICE: ${TUTTI_THINKER_DEVICE:-${TUTTI_DEVICE:-ascend910}}
      TUTTI_SHARES_CARD_WITH: ${TUTTI_SHARES_CARD_WITH:-none}

  talker:
    <<: *ascend
    image: tutti-talker:ascend910
    devices: ["/dev/davinci${TUTTI_TALKER_CHIP:-1}"]
    environment:
      TUTTI_DEVICE: ${TUTTI_TALKER_DEVICE:-${TUTTI_DEVICE:-ascend910}}
      TUTTI_SHARES_CARD_WITH: ${TUTTI_SHARES_CARD_WITH:-none}

  code2wav:
    <<: *ascend
    image: tutti-code2wav:ascend910
    devices: ["/dev/davinci${TUTTI_CODE2WAV_CHIP:-2}"]
    environment:
      TUTTI_DEVICE: ${TUTTI_CODE2WAV_DEVICE:-${TUTTI_DEVICE:-ascend910}}
      TUTTI_SHARES_CARD_WITH: ${TUTTI_SHARES_CARD_WITH:-none}

  diffusion:
    <<: *ascend
    image: tutti-diffusion:ascend910
    devices: ["/dev/davinci${TUTTI_DIFFUSION_CHIP:-3}"]
    environment:
      TUTTI_DEVICE: ${TUTTI_DIFFUSION_DEVICE:-${TUTTI_DEVICE:-ascend910}}
      TUTTI_SHARES_CARD_WITH: ${TUTTI_SHARES_CARD_WITH:-none}
