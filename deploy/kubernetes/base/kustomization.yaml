apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: tutti
resources: [namespace.yaml, gateway.yaml, stages.yaml]

patches:
  - {path: every-pod.yaml, target: {kind: Deployment}}
  - {path: every-stage.yaml, target: {kind: Deployment, labelSelector: "tier in (stage, vision)"}}
  - {path: every-stage-service.yaml, target: {kind: Service, labelSelector: "tier in (stage, vision)"}}

# Any TUTTI_<FLAG> or HF_* variable can go here. A change restarts the pods, one at a time.
configMapGenerator:
  - name: settings
    literals:
      - TUTTI_MODEL=compact
      - TUTTI_LOG_FORMAT=json
