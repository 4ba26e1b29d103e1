# One download for all pods. It needs a storage class that several nodes can write to.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources: [claim.yaml]
patches:
  - target: {kind: Deployment, labelSelector: "tier in (stage, vision)"}
    patch: |
      apiVersion: apps/v1
      kind: Deployment
      metadata: {name: any}
      spec:
        template:
          spec:
            volumes:
              - name: models
                emptyDir: null
                persistentVolumeClaim: {claimName: models}
  # For the model of semantic_vad, and for all models where this pod runs `tutti serve`.
  - patch: |
      apiVersion: apps/v1
      kind: Deployment
      metadata: {name: gateway}
      spec:
        template:
          spec:
            containers: [{name: tutti, volumeMounts: [{name: models, mountPath: /models}]}]
            volumes:
              - name: models
                emptyDir: null
                persistentVolumeClaim: {claimName: models}
