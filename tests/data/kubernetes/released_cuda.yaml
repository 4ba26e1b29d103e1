# What `kubectl kustomize deploy/kubernetes/cuda` gave in release 0.1.0. Never edit it.
apiVersion: v1
kind: Namespace
metadata: {name: tutti}
---
apiVersion: v1
data: {TUTTI_LOG_FORMAT: json, TUTTI_MODEL: compact}
kind: ConfigMap
metadata: {name: settings-772c9gm9ft, namespace: tutti}
---
apiVersion: v1
kind: Service
metadata: {name: api, namespace: tutti}
spec:
  ports:
  - {name: http, port: 8000}
  - {name: grpc, port: 50051}
  selector: {app: gateway}
---
apiVersion: v1
kind: Service
metadata:
  labels: {tier: stage}
  name: code2wav
  namespace: tutti
spec:
  clusterIP: None
  ports:
  - {name: grpc, port: 50060}
  - {name: metrics, port: 9400}
  publishNotReadyAddresses: true
  selector: {app: code2wav}
---
apiVersion: v1
kind: Service
metadata:
  labels: {tier: stage}
  name: diffusion
  namespace: tutti
spec:
  clusterIP: None
  ports:
  - {name: grpc, port: 50060}
  - {name: metrics, port: 9400}
  publishNotReadyAddresses: true
  selector: {app: diffusion}
---
apiVersion: v1
kind: Service
metadata: {name: gateway, namespace: tutti}
spec:
  clusterIP: None
  ports:
  - {name: http, port: 8000}
  publishNotReadyAddresses: true
  selector: {app: gateway}
---
apiVersion: v1
kind: Service
metadata:
  labels: {tier: stage}
  name: talker
  namespace: tutti
spec:
  clusterIP: None
  ports:
  - {name: grpc, port: 50060}
  - {name: metrics, port: 9400}
  publishNotReadyAddresses: true
  selector: {app: talker}
---
apiVersion: v1
kind: Service
metadata:
  labels: {tier: stage}
  name: thinker
  namespace: tutti
spec:
  clusterIP: None
  ports:
  - {name: grpc, port: 50060}
  - {name: metrics, port: 9400}
  publishNotReadyAddresses: true
  selector: {app: thinker}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  labels: {tier: stage}
  name: code2wav
  namespace: tutti
spec:
  progressDeadlineSeconds: 7200
  selector:
    matchLabels: {app: code2wav}
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  template:
    metadata:
      labels: {app: code2wav}
    spec:
      automountServiceAccountToken: false
      containers:
      - args: [tutti, stage, code2wav]
        env:
        - {name: TUTTI_DEVICE, value: cuda}
        - {name: TUTTI_PORT, value: '50060'}
        - {name: TUTTI_METRICS_PORT, value: '9400'}
        - name: HF_TOKEN
          valueFrom:
            secretKeyRef: {key: HF_TOKEN, name: secrets, optional: true}
        envFrom:
        - configMapRef: {name: settings-772c9gm9ft}
        image: tutti-code2wav:cuda
        livenessProbe:
          failureThreshold: 12
          grpc: {port: 50060, service: liveness}
          timeoutSeconds: 10
        name: tutti
        ports:
        - {containerPort: 50060, name: grpc}
        - {containerPort: 9400, name: metrics}
        readinessProbe:
          grpc: {port: 50060}
          periodSeconds: 5
          timeoutSeconds: 5
        resources:
          limits: {nvidia.com/gpu: 1}
          requests: {cpu: '1', memory: 1Gi}
        securityContext:
          allowPrivilegeEscalation: false
          capabilities:
            drop: [ALL]
        volumeMounts:
        - {mountPath: /models, name: models}
      enableServiceLinks: false
      securityContext:
        fsGroup: 1000
        fsGroupChangePolicy: OnRootMismatch
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      terminationGracePeriodSeconds: 135
      tolerations:
      - {effect: NoSchedule, key: nvidia.com/gpu, operator: Exists}
      volumes:
      - emptyDir: {}
        name: models
---
apiVersion: apps/v1
kind: Deployment
metadata:
  labels: {tier: stage}
  name: diffusion
  namespace: tutti
spec:
  progressDeadlineSeconds: 7200
  selector:
    matchLabels: {app: diffusion}
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  template:
    metadata:
      labels: {app: diffusion}
    spec:
      automountServiceAccountToken: false
      containers:
      - args: [tutti, stage, diffusion, --background]
        env:
        - {name: TUTTI_DEVICE, value: cuda}
        - {name: TUTTI_PORT, value: '50060'}
        - {name: TUTTI_METRICS_PORT, value: '9400'}
        - name: HF_TOKEN
          valueFrom:
            secretKeyRef: {key: HF_TOKEN, name: secrets, optional: true}
        envFrom:
        - configMapRef: {name: settings-772c9gm9ft}
        image: tutti-diffusion:cuda
        livenessProbe:
          failureThreshold: 12
          grpc: {port: 50060, service: liveness}
          timeoutSeconds: 10
        name: tutti
        ports:
        - {containerPort: 50060, name: grpc}
        - {containerPort: 9400, name: metrics}
        readinessProbe:
          grpc: {port: 50060}
          periodSeconds: 5
          timeoutSeconds: 5
        resources:
          limits: {nvidia.com/gpu: 1}
          requests: {cpu: 500m, memory: 1Gi}
        securityContext:
          allowPrivilegeEscalation: false
          capabilities:
            drop: [ALL]
        volumeMounts:
        - {mountPath: /models, name: models}
      enableServiceLinks: false
      securityContext:
        fsGroup: 1000
        fsGroupChangePolicy: OnRootMismatch
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      terminationGracePeriodSeconds: 135
      tolerations:
      - {effect: NoSchedule, key: nvidia.com/gpu, operator: Exists}
      volumes:
      - emptyDir: {}
        name: models
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: gateway, namespace: tutti}
spec:
  progressDeadlineSeconds: 7200
  selector:
    matchLabels: {app: gateway}
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  template:
    metadata:
      labels: {app: gateway}
    spec:
      automountServiceAccountToken: false
      containers:
      - args: [tutti, gateway]
        env:
        - {name: TUTTI_GRPC_PORT, value: '50051'}
        - {name: TUTTI_THINKER, value: 'thinker:50060'}
        - {name: TUTTI_TALKER, value: 'talker:50060'}
        - {name: TUTTI_CODE2WAV, value: 'code2wav:50060'}
        - {name: TUTTI_DIFFUSION, value: 'diffusion:50060'}
        - name: TUTTI_API_KEY
          valueFrom:
            secretKeyRef: {key: TUTTI_API_KEY, name: secrets, optional: true}
        envFrom:
        - configMapRef: {name: settings-772c9gm9ft}
        image: tutti-gateway:cpu
        lifecycle:
          preStop:
            exec:
              command: [sleep, '5']
        livenessProbe:
          failureThreshold: 12
          grpc: {port: 50051, service: liveness}
          timeoutSeconds: 10
        name: tutti
        ports:
        - {containerPort: 8000, name: http}
        - {containerPort: 50051, name: grpc}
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
      enableServiceLinks: false
      securityContext:
        fsGroup: 1000
        fsGroupChangePolicy: OnRootMismatch
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      terminationGracePeriodSeconds: 135
---
apiVersion: apps/v1
kind: Deployment
metadata:
  labels: {tier: stage}
  name: talker
  namespace: tutti
spec:
  progressDeadlineSeconds: 7200
  selector:
    matchLabels: {app: talker}
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  template:
    metadata:
      labels: {app: talker}
    spec:
      automountServiceAccountToken: false
      containers:
      - args: [tutti, stage, talker]
        env:
        - {name: TUTTI_DEVICE, value: cuda}
        - {name: TUTTI_PORT, value: '50060'}
        - {name: TUTTI_METRICS_PORT, value: '9400'}
        - name: HF_TOKEN
          valueFrom:
            secretKeyRef: {key: HF_TOKEN, name: secrets, optional: true}
        envFrom:
        - configMapRef: {name: settings-772c9gm9ft}
        image: tutti-talker:cuda
        livenessProbe:
          failureThreshold: 12
          grpc: {port: 50060, service: liveness}
          timeoutSeconds: 10
        name: tutti
        ports:
        - {containerPort: 50060, name: grpc}
        - {containerPort: 9400, name: metrics}
        readinessProbe:
          grpc: {port: 50060}
          periodSeconds: 5
          timeoutSeconds: 5
        resources:
          limits: {nvidia.com/gpu: 1}
          requests: {cpu: 500m, memory: 1Gi}
        securityContext:
          allowPrivilegeEscalation: false
          capabilities:
            drop: [ALL]
        volumeMounts:
        - {mountPath: /models, name: models}
      enableServiceLinks: false
      securityContext:
        fsGroup: 1000
        fsGroupChangePolicy: OnRootMismatch
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      terminationGracePeriodSeconds: 135
      tolerations:
      - {effect: NoSchedule, key: nvidia.com/gpu, operator: Exists}
      volumes:
      - emptyDir: {}
        name: models
---
apiVersion: apps/v1
kind: Deployment
metadata:
  labels: {tier: stage}
  name: thinker
  namespace: tutti
spec:
  progressDeadlineSeconds: 7200
  selector:
    matchLabels: {app: thinker}
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  template:
    metadata:
      labels: {app: thinker}
    spec:
      automountServiceAccountToken: false
      containers:
      - args: [tutti, stage, thinker]
        env:
        - {name: TUTTI_DEVICE, value: cuda}
        - {name: TUTTI_PORT, value: '50060'}
        - {name: TUTTI_METRICS_PORT, value: '9400'}
        - name: HF_TOKEN
          valueFrom:
            secretKeyRef: {key: HF_TOKEN, name: secrets, optional: true}
        envFrom:
        - configMapRef: {name: settings-772c9gm9ft}
        image: tutti-thinker:cuda
        livenessProbe:
          failureThreshold: 12
          grpc: {port: 50060, service: liveness}
          timeoutSeconds: 10
        name: tutti
        ports:
        - {containerPort: 50060, name: grpc}
        - {containerPort: 9400, name: metrics}
        readinessProbe:
          grpc: {port: 50060}
          periodSeconds: 5
          timeoutSeconds: 5
        resources:
          limits: {nvidia.com/gpu: 1}
          requests: {cpu: '2', memory: 3Gi}
        securityContext:
          allowPrivilegeEscalation: false
          capabilities:
            drop: [ALL]
        volumeMounts:
        - {mountPath: /models, name: models}
      enableServiceLinks: false
      securityContext:
        fsGroup: 1000
        fsGroupChangePolicy: OnRootMismatch
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      terminationGracePeriodSeconds: 135
      tolerations:
      - {effect: NoSchedule, key: nvidia.com/gpu, operator: Exists}
      volumes:
      - emptyDir: {}
        name: models
