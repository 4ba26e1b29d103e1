# One GPU per stage. To keep a stage on the CPU, exclude it from the target and remove its entry in `images`.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../base]

images:
  - {name: tutti-thinker, newTag: cuda}
  - {name: tutti-talker, newTag: cuda}
  - {name: tutti-code2wav, newTag: cuda}
  - {name: tutti-diffusion, newTag: cuda}

patches:
  - {path: device.yaml, target: {kind: Deployment, labelSelector: tier=stage}}
