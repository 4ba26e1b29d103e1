apiVersion: apps/v1
kind: Deployment
metadata: {name: gateway}
spec:
  selector: {matchLabels: {app: gateway}}
  template:
    metadata: {labels: {app: gateway}}
    spec:
      containers:
        - name: tutti
          image: tutti-gateway:cpu
          args: [tutti, gateway]
          env:
            - {name: TUTTI_GRPC_PORT, value: "50051"}
            - {name: TUTTI_THINKER, value: "thinker:50060"}
            - {name: TUTTI_TALKER, value: "talker:50060"}
            - {name: TUTTI_CODE2WAV, value: "code2wav:50060"}
            - {name: TUTTI_DIFFUSION, value: "diffusion:50060"}
            - {name: TUTTI_VISION, value: "vision:50060"}
            - name: TUTTI_API_KEY
              valueFrom: {secretKeyRef: {name: secrets, key: TUTTI_API_KEY, optional: true}}
          ports:
            - {name: http, containerPort: 8000}
            - {name: grpc, containerPort: 50051}
          # Ready even if a stage is down: text works without a talker, and errors name the cause.
          readinessProbe: {grpc: {port: 50051, service: liveness}, periodSeconds: 5, timeoutSeconds: 5}
          livenessProbe: {grpc: {port: 50051, service: liveness}, timeoutSeconds: 10, failureThreshold: 12}
          # A draining gateway rejects new requests, so wait until the Service stops routing to it.
          lifecycle: {preStop: {exec: {command: [sleep, "5"]}}}
          resources: {requests: {cpu: 500m, memory: 512Mi}}
---
# For clients.
apiVersion: v1
kind: Service
metadata: {name: api}
spec:
  selector: {app: gateway}
  ports:
    - {name: http, port: 8000}
    - {name: grpc, port: 50051}
---
# For Prometheus, which scrapes every pod.
apiVersion: v1
kind: Service
metadata: {name: gateway}
spec:
  selector: {app: gateway}
  clusterIP: None
  publishNotReadyAddresses: true
  ports: [{name: http, port: 8000}]
