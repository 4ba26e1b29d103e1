# The host files and devices that a stage needs on any Ascend chip. The Ascend overlays extend this.
services:
  stage: &driver
    devices: [/dev/davinci_manager, /dev/devmm_svm, /dev/hisi_hdc]
    group_add: ["${ASCEND_GROUP:-1000}"] # The group that owns the device nodes.
    shm_size: 1gb
    volumes:
      - /etc/ascend_install.info:/etc/ascend_install.info:ro
      - /usr/local/Ascend/driver/lib64:/usr/local/Ascend/driver/lib64:ro
      - /usr/local/Ascend/driver/version.info:/usr/local/Ascend/driver/version.info:ro
      - /usr/local/bin/npu-smi:/usr/local/bin/npu-smi:ro
      - /usr/local/dcmi:/usr/local/dcmi:ro

  # For the speech stages of a 310P. The default is the second chip of an Atlas 300I Duo.
  stage-with-talker-chip:
    extends: stage
    devices: ["/dev/davinci${TUTTI_TALKER_CHIP:-1}"]
  stage-with-code2wav-chip:
    extends: stage
    devices: ["/dev/davinci${TUTTI_CODE2WAV_CHIP:-1}"]

  # Whole services, for replicas that compose.yaml does not have.
  thinker:
    <<: *driver
    extends: {file: ../../compose.yaml, service: thinker}
  talker:
    <<: *driver
    extends: {file: ../../compose.yaml, service: talker}
