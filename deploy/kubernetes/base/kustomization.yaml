apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: tutti
resources: [namespace.yaml, workloads.yaml]

# Any TUTTI_<FLAG> or HF_* variable can go here. A change restarts the pods, one at a time.
configMapGenerator:
  - name: settings
    literals:
      - TUTTI_MODEL=compact
      - TUTTI_LOG_FORMAT=json
