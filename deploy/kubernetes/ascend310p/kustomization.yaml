# One chip for the thinker and one for diffusion. Huawei's CCE calls the resource huawei.com/ascend-310.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../base]
components: [../ascend]

images:
  - {name: tutti-thinker, newTag: ascend310p}
  - {name: tutti-diffusion, newTag: ascend310p}

patches:
  - {path: device.yaml, target: {kind: Deployment, name: "thinker|diffusion"}}
  # The speech stages stay on the CPU, perhaps on nodes that have no driver to mount.
  - target: {kind: Deployment, name: "talker|code2wav"}
    patch: |
      - {op: replace, path: /spec/template/spec/volumes, value: [{name: models, emptyDir: {}}]}
      - {op: replace, path: /spec/template/spec/containers/0/volumeMounts, value: [{name: models, mountPath: /models}]}
