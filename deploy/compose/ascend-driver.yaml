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

  # Whole services, for replicas that compose.yaml does not have.
  thinker:
    <<: *driver
    extends: {file: ../../compose.yaml, service: thinker}
  talker:
    <<: *driver
    extends: {file: ../../compose.yaml, service: talker}
