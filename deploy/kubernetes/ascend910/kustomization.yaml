# One chip for each stage. Huawei's CCE calls the resource huawei.com/ascend-1980.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../base]
components: [../ascend]

images:
  - {name: tutti-thinker, newTag: ascend910}
  - {name: tutti-talker, newTag: ascend910}
  - {name: tutti-code2wav, newTag: ascend910}
  - {name: tutti-diffusion, newTag: ascend910}

patches:
  - {path: device.yaml, target: {kind: Deployment, labelSelector: tier=stage}}
