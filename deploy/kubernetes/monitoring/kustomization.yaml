# Prometheus and Grafana as in Compose, for a cluster without them. Their data is lost with their pods.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: tutti
resources: [../../prometheus, ../../grafana, prometheus.yaml, grafana.yaml]
