# Written by deploy/kubernetes/generate.py from the Helm chart. Change the chart, or patch this.
apiVersion: v1
kind: Service
metadata: {name: code2wav}
$patch: delete
---
apiVersion: v1
kind: Service
metadata: {name: diffusion}
$patch: delete
---
apiVersion: v1
kind: Service
metadata: {name: talker}
$patch: delete
---
apiVersion: v1
kind: Service
metadata: {name: thinker}
$patch: delete
---
apiVersion: v1
kind: Service
metadata: {name: vision}
$patch: delete
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: code2wav}
$patch: delete
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: diffusion}
$patch: delete
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: gateway}
spec:
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  template:
    spec:
      tolerations:
      - {effect: NoSchedule, key: nvidia.com/gpu, operator: Exists}
      containers:
      - name: tutti
        image: tutti-serve:cuda
        args: [tutti, serve]
        env:
        - {name: TUTTI_CODE2WAV_DEVICE, value: 'cuda:1'}
        - {name: TUTTI_DIFFUSION_DEVICE, value: 'cuda:1'}
        - {name: TUTTI_TALKER_DEVICE, value: 'cuda:1'}
        - {name: TUTTI_THINKER_DEVICE, value: cuda}
        - {name: TUTTI_VISION_DEVICE, value: 'cuda:1'}
        - name: HF_TOKEN
          valueFrom:
            secretKeyRef: {name: secrets, key: HF_TOKEN, optional: true}
        - name: MODELSCOPE_API_TOKEN
          valueFrom:
            secretKeyRef: {name: secrets, key: MODELSCOPE_API_TOKEN, optional: true}
        - {name: TUTTI_CODE2WAV, $patch: delete}
        - {name: TUTTI_DIFFUSION, $patch: delete}
        - {name: TUTTI_TALKER, $patch: delete}
        - {name: TUTTI_THINKER, $patch: delete}
        - {name: TUTTI_VISION, $patch: delete}
        readinessProbe:
          grpc: {service: null}
        startupProbe:
          failureThreshold: 60
          grpc: {port: 50051, service: liveness}
          timeoutSeconds: 10
        resources:
          limits: {nvidia.com/gpu: 2}
          requests: {cpu: '4', memory: 16Gi}
        volumeMounts:
        - {mountPath: /models, name: models}
      volumes:
      - emptyDir: {}
        name: models
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: talker}
$patch: delete
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: thinker}
$patch: delete
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: vision}
$patch: delete
