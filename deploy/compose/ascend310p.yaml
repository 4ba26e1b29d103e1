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

  # A speech stage gets a chip only if its own device is set, so the default needs no second chip.
  talker:
    <<: *ascend
    extends:
      file: deploy/compose/ascend-driver.yaml
      service: stage${TUTTI_TALKER_DEVICE:+-with-talker-chip}
    image: tutti-talker:ascend310p
    environment:
      TUTTI_DEVICE: ${TUTTI_TALKER_DEVICE:-cpu}
      TUTTI_SHARES_CARD_WITH: ${TUTTI_SHARES_CARD_WITH:-none}

  code2wav:
    <<: *ascend
    extends:
      file: deploy/compose/ascend-driver.yaml
      service: stage${TUTTI_CODE2WAV_DEVICE:+-with-code2wav-chip}
    image: tutti-code2wav:ascend310p
    environment:
      TUTTI_DEVICE: ${TUTTI_CODE2WAV_DEVICE:-cpu}
      TUTTI_SHARES_CARD_WITH: ${TUTTI_SHARES_CARD_WITH:-none}

  diffusion:
    environment:
      TUTTI_DEVICE: ${TUTTI_DIFFUSION_DEVICE:-cpu}
