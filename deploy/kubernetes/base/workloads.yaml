# Written by deploy/kubernetes/generate.py from the Helm chart. Change the chart, or patch this.
apiVersion: v1
kind: Service
metadata:
  name: code2wav
  labels: {tier: stage}
spec:
  selector: {app: code2wav}
  clusterIP: None
  publishNotReadyAddresses: true
  ports:
  - {name: grpc, port: 50060}
  - {name: metrics, port: 9400}
---
apiVersion: v1
kind: Service
metadata:
  name: diffusion
  labels: {tier: stage}
spec:
  selector: {app: diffusion}
  clusterIP: None
  publishNotReadyAddresses: true
  ports:
  - {name: grpc, port: 50060}
  - {name: metrics, port: 9400}
---
apiVersion: v1
kind: Service
metadata: {name: gateway}
spec:
  selector: {app: gateway}
  clusterIP: None
  publishNotReadyAddresses: true
  ports:
  - {name: http, port: 8000}
---
apiVersion: v1
kind: Service
metadata:
  name: talker
  labels: {tier: stage}
spec:
  selector: {app: talker}
  clusterIP: None
  publishNotReadyAddresses: true
  ports:
  - {name: grpc, port: 50060}
  - {name: metrics, port: 9400}
---
apiVersion: v1
kind: Service
metadata:
  name: thinker
  labels: {tier: stage}
spec:
  selector: {app: thinker}
  clusterIP: None
  publishNotReadyAddresses: true
  ports:
  - {name: grpc, port: 50060}
  - {name: metrics, port: 9400}
---
apiVersion: v1
kind: Service
metadata:
  name: vision
  labels: {tier: vision}
spec:
  selector: {app: vision}
  clusterIP: None
  publishNotReadyAddresses: true
  ports:
  - {name: grpc, port: 50060}
  - {name: metrics, port: 9400}
---
apiVersion: v1
kind: Service
metadata: {name: api}
spec:
  selector: {app: gateway}
  ports:
  - {name: http, port: 8000}
  - {name: grpc, port: 50051}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: code2wav
  labels: {tier: stage}
spec:
  selector:
    matchLabels: {app: code2wav}
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  progressDeadlineSeconds: 7200
  template:
    metadata:
      labels: {app: code2wav}
    spec:
      terminationGracePeriodSeconds: 135
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        fsGroup: 1000
        fsGroupChangePolicy: OnRootMismatch
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
      - name: tutti
        image: tutti-code2wav:cpu
        args: [tutti, stage, code2wav]
        ports:
        - {name: grpc, containerPort: 50060}
        - {name: metrics, containerPort: 9400}
        envFrom:
        - configMapRef: {name: settings}
        env:
        - {name: TUTTI_DTYPE, value: ''}
        - {name: TUTTI_METRICS_PORT, value: '9400'}
        - {name: TUTTI_PORT, value: '50060'}
        - name: HF_TOKEN
          valueFrom:
            secretKeyRef: {name: secrets, key: HF_TOKEN, optional: true}
        - name: MODELSCOPE_API_TOKEN
          valueFrom:
            secretKeyRef: {name: secrets, key: MODELSCOPE_API_TOKEN, optional: true}
        - name: OTEL_EXPORTER_OTLP_HEADERS
          valueFrom:
            secretKeyRef: {name: secrets, key: OTEL_EXPORTER_OTLP_HEADERS, optional: true}
        livenessProbe:
          failureThreshold: 12
          grpc: {port: 50060, service: liveness}
          timeoutSeconds: 10
        readinessProbe:
          grpc: {port: 50060}
          periodSeconds: 5
          timeoutSeconds: 5
        resources:
          requests: {cpu: '1', memory: 1Gi}
        securityContext:
          allowPrivilegeEscalation: false
          capabilities:
            drop: [ALL]
        volumeMounts:
        - {mountPath: /models, name: models}
      volumes:
      - emptyDir: {}
        name: models
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: diffusion
  labels: {tier: stage}
spec:
  selector:
    matchLabels: {app: diffusion}
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  progressDeadlineSeconds: 7200
  template:
    metadata:
      labels: {app: diffusion}
    spec:
      terminationGracePeriodSeconds: 135
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        fsGroup: 1000
        fsGroupChangePolicy: OnRootMismatch
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
      - name: tutti
        image: tutti-diffusion:cpu
        args: [tutti, stage, diffusion, --background]
        ports:
        - {name: grpc, containerPort: 50060}
        - {name: metrics, containerPort: 9400}
        envFrom:
        - configMapRef: {name: settings}
        env:
        - {name: TUTTI_METRICS_PORT, value: '9400'}
        - {name: TUTTI_PORT, value: '50060'}
        - name: HF_TOKEN
          valueFrom:
            secretKeyRef: {name: secrets, key: HF_TOKEN, optional: true}
        - name: MODELSCOPE_API_TOKEN
          valueFrom:
            secretKeyRef: {name: secrets, key: MODELSCOPE_API_TOKEN, optional: true}
        - name: OTEL_EXPORTER_OTLP_HEADERS
          valueFrom:
            secretKeyRef: {name: secrets, key: OTEL_EXPORTER_OTLP_HEADERS, optional: true}
        livenessProbe:
          failureThreshold: 12
          grpc: {port: 50060, service: liveness}
          timeoutSeconds: 10
        readinessProbe:
          grpc: {port: 50060}
          periodSeconds: 5
          timeoutSeconds: 5
        resources:
          requests: {cpu: 500m, memory: 1Gi}
        securityContext:
          allowPrivilegeEscalation: false
          capabilities:
            drop: [ALL]
        volumeMounts:
        - {mountPath: /models, name: models}
      volumes:
      - emptyDir: {}
        name: models
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: gateway}
spec:
  selector:
    matchLabels: {app: gateway}
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  progressDeadlineSeconds: 7200
  template:
    metadata:
      labels: {app: gateway}
    spec:
      terminationGracePeriodSeconds: 135
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        fsGroup: 1000
        fsGroupChangePolicy: OnRootMismatch
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
      - name: tutti
        image: tutti-gateway:cpu
        args: [tutti, gateway]
        ports:
        - {name: http, containerPort: 8000}
        - {name: grpc, containerPort: 50051}
        lifecycle:
          preStop:
            exec:
              command: [sleep, '5']
        envFrom:
        - configMapRef: {name: settings}
        env:
        - {name: TUTTI_CODE2WAV, value: 'code2wav:50060'}
        - {name: TUTTI_DIFFUSION, value: 'diffusion:50060'}
        - {name: TUTTI_GRPC_PORT, value: '50051'}
        - {name: TUTTI_TALKER, value: 'talker:50060'}
        - {name: TUTTI_THINKER, value: 'thinker:50060'}
        - {name: TUTTI_VISION, value: 'vision:50060'}
        - name: TUTTI_API_KEY
          valueFrom:
            secretKeyRef: {name: secrets, key: TUTTI_API_KEY, optional: true}
        - name: OTEL_EXPORTER_OTLP_HEADERS
          valueFrom:
            secretKeyRef: {name: secrets, key: OTEL_EXPORTER_OTLP_HEADERS, optional: true}
        livenessProbe:
          failureThreshold: 12
          grpc: {port: 50051, service: liveness}
          timeoutSeconds: 10
        readinessProbe:
          grpc: {port: 50051, service: liveness}
          periodSeconds: 5
          timeoutSeconds: 5
        resources:
          requests: {cpu: 500m, memory: 512Mi}
        securityContext:
          allowPrivilegeEscalation: false
          capabilities:
            drop: [ALL]
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: talker
  labels: {tier: stage}
spec:
  selector:
    matchLabels: {app: talker}
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  progressDeadlineSeconds: 7200
  template:
    metadata:
      labels: {app: talker}
    spec:
      terminationGracePeriodSeconds: 135
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        fsGroup: 1000
        fsGroupChangePolicy: OnRootMismatch
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
      - name: tutti
        image: tutti-talker:cpu
        args: [tutti, stage, talker]
        ports:
        - {name: grpc, containerPort: 50060}
        - {name: metrics, containerPort: 9400}
        envFrom:
        - configMapRef: {name: settings}
        env:
        - {name: TUTTI_METRICS_PORT, value: '9400'}
        - {name: TUTTI_PORT, value: '50060'}
        - name: HF_TOKEN
          valueFrom:
            secretKeyRef: {name: secrets, key: HF_TOKEN, optional: true}
        - name: MODELSCOPE_API_TOKEN
          valueFrom:
            secretKeyRef: {name: secrets, key: MODELSCOPE_API_TOKEN, optional: true}
        - name: OTEL_EXPORTER_OTLP_HEADERS
          valueFrom:
            secretKeyRef: {name: secrets, key: OTEL_EXPORTER_OTLP_HEADERS, optional: true}
        livenessProbe:
          failureThreshold: 12
          grpc: {port: 50060, service: liveness}
          timeoutSeconds: 10
        readinessProbe:
          grpc: {port: 50060}
          periodSeconds: 5
          timeoutSeconds: 5
        resources:
          requests: {cpu: 500m, memory: 1Gi}
        securityContext:
          allowPrivilegeEscalation: false
          capabilities:
            drop: [ALL]
        volumeMounts:
        - {mountPath: /models, name: models}
      volumes:
      - emptyDir: {}
        name: models
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: thinker
  labels: {tier: stage}
spec:
  selector:
    matchLabels: {app: thinker}
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  progressDeadlineSeconds: 7200
  template:
    metadata:
      labels: {app: thinker}
    spec:
      terminationGracePeriodSeconds: 135
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        fsGroup: 1000
        fsGroupChangePolicy: OnRootMismatch
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
      - name: tutti
        image: tutti-thinker:cpu
        args: [tutti, stage, thinker]
        ports:
        - {name: grpc, containerPort: 50060}
        - {name: metrics, containerPort: 9400}
        envFrom:
        - configMapRef: {name: settings}
        env:
        - {name: TUTTI_METRICS_PORT, value: '9400'}
        - {name: TUTTI_PORT, value: '50060'}
        - name: HF_TOKEN
          valueFrom:
            secretKeyRef: {name: secrets, key: HF_TOKEN, optional: true}
        - name: MODELSCOPE_API_TOKEN
          valueFrom:
            secretKeyRef: {name: secrets, key: MODELSCOPE_API_TOKEN, optional: true}
        - name: OTEL_EXPORTER_OTLP_HEADERS
          valueFrom:
            secretKeyRef: {name: secrets, key: OTEL_EXPORTER_OTLP_HEADERS, optional: true}
        livenessProbe:
          failureThreshold: 12
          grpc: {port: 50060, service: liveness}
          timeoutSeconds: 10
        readinessProbe:
          grpc: {port: 50060}
          periodSeconds: 5
          timeoutSeconds: 5
        resources:
          requests: {cpu: '2', memory: 3Gi}
        securityContext:
          allowPrivilegeEscalation: false
          capabilities:
            drop: [ALL]
        volumeMounts:
        - {mountPath: /models, name: models}
      volumes:
      - emptyDir: {}
        name: models
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: vision
  labels: {tier: vision}
spec:
  selector:
    matchLabels: {app: vision}
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  progressDeadlineSeconds: 7200
  template:
    metadata:
      labels: {app: vision}
    spec:
      terminationGracePeriodSeconds: 135
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        fsGroup: 1000
        fsGroupChangePolicy: OnRootMismatch
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
      - name: tutti
        image: tutti-thinker:cpu
        args: [tutti, stage, vision]
        ports:
        - {name: grpc, containerPort: 50060}
        - {name: metrics, containerPort: 9400}
        envFrom:
        - configMapRef: {name: settings}
        env:
        - {name: TUTTI_DEVICE, value: cpu}
        - {name: TUTTI_ENGINE, value: ''}
        - {name: TUTTI_ENGINE_ARGS, value: ''}
        - {name: TUTTI_GPU_MEMORY_UTILIZATION, value: ''}
        - {name: TUTTI_KV_CACHE_MEMORY_BYTES, value: ''}
        - {name: TUTTI_MAX_MODEL_LEN, value: ''}
        - {name: TUTTI_MAX_NUM_BATCHED_TOKENS, value: ''}
        - {name: TUTTI_MAX_NUM_SEQS, value: ''}
        - {name: TUTTI_METRICS_PORT, value: '9400'}
        - {name: TUTTI_PORT, value: '50060'}
        - {name: TUTTI_SPECULATIVE_CONFIG, value: ''}
        - {name: TUTTI_TENSOR_PARALLEL_SIZE, value: ''}
        - name: HF_TOKEN
          valueFrom:
            secretKeyRef: {name: secrets, key: HF_TOKEN, optional: true}
        - name: MODELSCOPE_API_TOKEN
          valueFrom:
            secretKeyRef: {name: secrets, key: MODELSCOPE_API_TOKEN, optional: true}
        - name: OTEL_EXPORTER_OTLP_HEADERS
          valueFrom:
            secretKeyRef: {name: secrets, key: OTEL_EXPORTER_OTLP_HEADERS, optional: true}
        livenessProbe:
          failureThreshold: 12
          grpc: {port: 50060, service: liveness}
          timeoutSeconds: 10
        readinessProbe:
          grpc: {port: 50060}
          periodSeconds: 5
          timeoutSeconds: 5
        resources:
          requests: {cpu: 500m, memory: 2Gi}
        securityContext:
          allowPrivilegeEscalation: false
          capabilities:
            drop: [ALL]
        volumeMounts:
        - {mountPath: /models, name: models}
      volumes:
      - emptyDir: {}
        name: models
