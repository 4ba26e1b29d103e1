# WebRTC calls. A call's media must reach the pod that answered it, which a Service cannot promise. So each
# gateway takes a UDP port on its node, and names the node's address in its answers.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - patch: |
      apiVersion: apps/v1
      kind: Deployment
      metadata: {name: gateway}
      spec:
        template:
          spec:
            containers:
              - name: tutti
                env:
                  - {name: TUTTI_WEBRTC_PORTS, value: "50000"}
                  - name: TUTTI_WEBRTC_ADDRESS
                    valueFrom: {fieldRef: {fieldPath: status.hostIP}}
                ports:
                  - {name: media, containerPort: 50000, hostPort: 50000, protocol: UDP}
