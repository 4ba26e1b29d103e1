# The host's driver, for an Ascend overlay of your own on ../base. The device plugin adds the device nodes.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - {path: driver.yaml, target: {kind: Deployment, labelSelector: "tier in (stage, vision)"}}
  - {path: vision.yaml}
