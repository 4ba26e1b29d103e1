# `vision` holds no chip, but it runs the thinker's image, whose torch needs the driver. So it joins a thinker's node.
apiVersion: apps/v1
kind: Deployment
metadata: {name: vision}
spec:
  template:
    spec:
      affinity:
        podAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - {labelSelector: {matchLabels: {app: thinker}}, topologyKey: kubernetes.io/hostname}
      tolerations:
        - {key: huawei.com/Ascend910, operator: Exists, effect: NoSchedule}
        - {key: huawei.com/Ascend310P, operator: Exists, effect: NoSchedule}
