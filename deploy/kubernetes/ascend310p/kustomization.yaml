# Written by deploy/kubernetes/generate.py from the Helm chart. Change the chart, or patch this.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../base]
patches:
- {path: patches.yaml}
