# docker compose -f compose.yaml -f deploy/compose/ascend310p.yaml up
# One 310P, for the thinker. The other stages use the CPU, and the chip cannot run diffusion.
x-ascend: &ascend
  extends: {file: deploy/compose/ascend-driver.yaml, service: stage}
  build:
    args: &arguments
      BASE_IMAGE: ${ASCEND_BASE_IMAGE:-ascendai/cann:9.1.0-310p-ubuntu22.04-py3.12}
      DEVICE: ascend310p

services:
  thinker:
    <<: *ascend
    image: tutti-thinker:ascend310p${TUTTI_THINKER_ENGINE:+-}${TUTTI_THINKER_ENGINE:-${TUTTI_ENGINE:+-${TUTTI_ENGINE}}}
    build:
      args:
        <<: *arguments
        ASCEND_INDEX_URL:
        SOC_VERSION:
        ENGINE: ${TUTTI_THINKER_ENGINE:-${TUTTI_ENGINE:-native}}
    devices: ["/dev/davinci${TUTTI_THINKER_CHIP:-0}"]
    environment:
      TUTTI_DEVICE: ${TUTTI_THINKER_DEVICE:-${TUTTI_DEVICE:-ascend310p}}
      TUTTI_SHARES_CARD_WITH: ${TUTTI_SHARES_CARD_WITH:-none}

  # A speech stage gets a chip only if one is named. /dev/null stands for none.
  talker:
    <<: *ascend
    image: tutti-talker:ascend310p
    devices: ["/dev/${TUTTI_TALKER_CHIP:+davinci}${TUTTI_TALKER_CHIP:-null}"]
    environment:
      TUTTI_DEVICE: ${TUTTI_TALKER_DEVICE:-cpu}

  code2wav:
    <<: *ascend
    image: tutti-code2wav:ascend310p
    devices: ["/dev/${TUTTI_CODE2WAV_CHIP:+davinci}${TUTTI_CODE2WAV_CHIP:-null}"]
    environment:
      TUTTI_DEVICE: ${TUTTI_CODE2WAV_DEVICE:-cpu}

  diffusion:
    environment:
      TUTTI_DEVICE: ${TUTTI_DIFFUSION_DEVICE:-cpu}
