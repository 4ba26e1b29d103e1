# Written by deploy/kubernetes/generate.py from the Helm chart. Change the chart, or patch this.
apiVersion: apps/v1
kind: Deployment
metadata: {name: code2wav}
spec:
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  template:
    spec:
      tolerations:
      - {effect: NoSchedule, key: huawei.com/Ascend910, operator: Exists}
      containers:
      - name: tutti
        image: tutti-code2wav:ascend910
        env:
        - {name: TUTTI_DEVICE, value: ascend910}
        - {name: TUTTI_SHARES_CARD_WITH, value: none}
        resources:
          limits: {huawei.com/Ascend910: 1}
        volumeMounts:
        - {mountPath: /usr/local/dcmi, name: dcmi, readOnly: true}
        - {mountPath: /usr/local/Ascend/driver/lib64, name: driver, readOnly: true}
        - {mountPath: /usr/local/Ascend/driver/version.info, name: driver-version, readOnly: true}
        - {mountPath: /etc/ascend_install.info, name: install-info, readOnly: true}
        - {mountPath: /usr/local/bin/npu-smi, name: npu-smi, readOnly: true}
        - {mountPath: /dev/shm, name: shared-memory}
      volumes:
      - name: dcmi
        hostPath: {path: /usr/local/dcmi}
      - name: driver
        hostPath: {path: /usr/local/Ascend/driver/lib64}
      - name: driver-version
        hostPath: {path: /usr/local/Ascend/driver/version.info}
      - name: install-info
        hostPath: {path: /etc/ascend_install.info}
      - name: npu-smi
        hostPath: {path: /usr/local/bin/npu-smi}
      - name: shared-memory
        emptyDir: {medium: Memory, sizeLimit: 1Gi}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: diffusion}
spec:
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  template:
    spec:
      tolerations:
      - {effect: NoSchedule, key: huawei.com/Ascend910, operator: Exists}
      containers:
      - name: tutti
        image: tutti-diffusion:ascend910
        env:
        - {name: TUTTI_DEVICE, value: ascend910}
        - {name: TUTTI_SHARES_CARD_WITH, value: none}
        resources:
          limits: {huawei.com/Ascend910: 1}
        volumeMounts:
        - {mountPath: /usr/local/dcmi, name: dcmi, readOnly: true}
        - {mountPath: /usr/local/Ascend/driver/lib64, name: driver, readOnly: true}
        - {mountPath: /usr/local/Ascend/driver/version.info, name: driver-version, readOnly: true}
        - {mountPath: /etc/ascend_install.info, name: install-info, readOnly: true}
        - {mountPath: /usr/local/bin/npu-smi, name: npu-smi, readOnly: true}
        - {mountPath: /dev/shm, name: shared-memory}
      volumes:
      - name: dcmi
        hostPath: {path: /usr/local/dcmi}
      - name: driver
        hostPath: {path: /usr/local/Ascend/driver/lib64}
      - name: driver-version
        hostPath: {path: /usr/local/Ascend/driver/version.info}
      - name: install-info
        hostPath: {path: /etc/ascend_install.info}
      - name: npu-smi
        hostPath: {path: /usr/local/bin/npu-smi}
      - name: shared-memory
        emptyDir: {medium: Memory, sizeLimit: 1Gi}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: talker}
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  template:
    spec:
      tolerations:
      - {effect: NoSchedule, key: huawei.com/Ascend910, operator: Exists}
      containers:
      - name: tutti
        image: tutti-talker:ascend910
        env:
        - {name: TUTTI_DEVICE, value: ascend910}
        - {name: TUTTI_SHARES_CARD_WITH, value: none}
        resources:
          limits: {huawei.com/Ascend910: 1}
        volumeMounts:
        - {mountPath: /usr/local/dcmi, name: dcmi, readOnly: true}
        - {mountPath: /usr/local/Ascend/driver/lib64, name: driver, readOnly: true}
        - {mountPath: /usr/local/Ascend/driver/version.info, name: driver-version, readOnly: true}
        - {mountPath: /etc/ascend_install.info, name: install-info, readOnly: true}
        - {mountPath: /usr/local/bin/npu-smi, name: npu-smi, readOnly: true}
        - {mountPath: /dev/shm, name: shared-memory}
      volumes:
      - name: dcmi
        hostPath: {path: /usr/local/dcmi}
      - name: driver
        hostPath: {path: /usr/local/Ascend/driver/lib64}
      - name: driver-version
        hostPath: {path: /usr/local/Ascend/driver/version.info}
      - name: install-info
        hostPath: {path: /etc/ascend_install.info}
      - name: npu-smi
        hostPath: {path: /usr/local/bin/npu-smi}
      - name: shared-memory
        emptyDir: {medium: Memory, sizeLimit: 1Gi}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: thinker}
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  template:
    spec:
      tolerations:
      - {effect: NoSchedule, key: huawei.com/Ascend910, operator: Exists}
      containers:
      - name: tutti
        image: tutti-thinker:ascend910
        env:
        - {name: TUTTI_DEVICE, value: 'ascend910:0,ascend910:1'}
        - {name: TUTTI_SHARES_CARD_WITH, value: none}
        resources:
          limits: {huawei.com/Ascend910: 2}
        volumeMounts:
        - {mountPath: /usr/local/dcmi, name: dcmi, readOnly: true}
        - {mountPath: /usr/local/Ascend/driver/lib64, name: driver, readOnly: true}
        - {mountPath: /usr/local/Ascend/driver/version.info, name: driver-version, readOnly: true}
        - {mountPath: /etc/ascend_install.info, name: install-info, readOnly: true}
        - {mountPath: /usr/local/bin/npu-smi, name: npu-smi, readOnly: true}
        - {mountPath: /dev/shm, name: shared-memory}
      volumes:
      - name: dcmi
        hostPath: {path: /usr/local/dcmi}
      - name: driver
        hostPath: {path: /usr/local/Ascend/driver/lib64}
      - name: driver-version
        hostPath: {path: /usr/local/Ascend/driver/version.info}
      - name: install-info
        hostPath: {path: /etc/ascend_install.info}
      - name: npu-smi
        hostPath: {path: /usr/local/bin/npu-smi}
      - name: shared-memory
        emptyDir: {medium: Memory, sizeLimit: 1Gi}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: vision}
spec:
  template:
    spec:
      affinity:
        podAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
          - labelSelector:
              matchLabels: {app: thinker}
            topologyKey: kubernetes.io/hostname
      tolerations:
      - {effect: NoSchedule, key: huawei.com/Ascend910, operator: Exists}
      containers:
      - name: tutti
        image: tutti-thinker:ascend910
        volumeMounts:
        - {mountPath: /usr/local/dcmi, name: dcmi, readOnly: true}
        - {mountPath: /usr/local/Ascend/driver/lib64, name: driver, readOnly: true}
        - {mountPath: /usr/local/Ascend/driver/version.info, name: driver-version, readOnly: true}
        - {mountPath: /etc/ascend_install.info, name: install-info, readOnly: true}
        - {mountPath: /usr/local/bin/npu-smi, name: npu-smi, readOnly: true}
        - {mountPath: /dev/shm, name: shared-memory}
      volumes:
      - name: dcmi
        hostPath: {path: /usr/local/dcmi}
      - name: driver
        hostPath: {path: /usr/local/Ascend/driver/lib64}
      - name: driver-version
        hostPath: {path: /usr/local/Ascend/driver/version.info}
      - name: install-info
        hostPath: {path: /etc/ascend_install.info}
      - name: npu-smi
        hostPath: {path: /usr/local/bin/npu-smi}
      - name: shared-memory
        emptyDir: {medium: Memory, sizeLimit: 1Gi}
