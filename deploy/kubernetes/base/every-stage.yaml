apiVersion: apps/v1
kind: Deployment
metadata: {name: any}
spec:
  template:
    spec:
      containers:
        - name: tutti
          env:
            - {name: TUTTI_PORT, value: "50060"}
            - {name: TUTTI_METRICS_PORT, value: "9400"}
            - name: HF_TOKEN
              valueFrom: {secretKeyRef: {name: secrets, key: HF_TOKEN, optional: true}}
          ports:
            - {name: grpc, containerPort: 50060}
            - {name: metrics, containerPort: 9400}
          readinessProbe: {grpc: {port: 50060}, periodSeconds: 5, timeoutSeconds: 5}
          # "liveness" also passes while loading and draining, so a long download does not kill the pod.
          livenessProbe: {grpc: {port: 50060, service: liveness}, timeoutSeconds: 10, failureThreshold: 12}
          volumeMounts: [{name: models, mountPath: /models}]
      volumes:
        - {name: models, emptyDir: {}} # The shared-models component makes it one volume for all pods.
