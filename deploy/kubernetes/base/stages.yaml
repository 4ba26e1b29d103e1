# What differs between the stages. The patches beside this file add the rest.
apiVersion: apps/v1
kind: Deployment
metadata: {name: thinker, labels: {tier: stage}}
spec:
  selector: {matchLabels: {app: thinker}}
  template:
    metadata: {labels: {app: thinker}}
    spec:
      containers:
        - name: tutti
          image: tutti-thinker:cpu
          args: [tutti, stage, thinker]
          resources: {requests: {cpu: "2", memory: 3Gi}}
---
apiVersion: v1
kind: Service
metadata: {name: thinker, labels: {tier: stage}}
spec: {selector: {app: thinker}}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: talker, labels: {tier: stage}}
spec:
  selector: {matchLabels: {app: talker}}
  template:
    metadata: {labels: {app: talker}}
    spec:
      containers:
        - name: tutti
          image: tutti-talker:cpu
          args: [tutti, stage, talker]
          resources: {requests: {cpu: 500m, memory: 1Gi}}
---
apiVersion: v1
kind: Service
metadata: {name: talker, labels: {tier: stage}}
spec: {selector: {app: talker}}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: code2wav, labels: {tier: stage}}
spec:
  selector: {matchLabels: {app: code2wav}}
  template:
    metadata: {labels: {app: code2wav}}
    spec:
      containers:
        - name: tutti
          image: tutti-code2wav:cpu
          args: [tutti, stage, code2wav]
          resources: {requests: {cpu: "1", memory: 1Gi}}
---
apiVersion: v1
kind: Service
metadata: {name: code2wav, labels: {tier: stage}}
spec: {selector: {app: code2wav}}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: diffusion, labels: {tier: stage}}
spec:
  selector: {matchLabels: {app: diffusion}}
  template:
    metadata: {labels: {app: diffusion}}
    spec:
      containers:
        - name: tutti
          image: tutti-diffusion:cpu
          args: [tutti, stage, diffusion, --background]
          resources: {requests: {cpu: 500m, memory: 1Gi}}
---
apiVersion: v1
kind: Service
metadata: {name: diffusion, labels: {tier: stage}}
spec: {selector: {app: diffusion}}
---
# A second thinker, for conversations with pictures or video. It downloads and loads its model at first use.
# It has its own tier, so that a patch that gives each stage a card gives none to this mostly idle pod.
apiVersion: apps/v1
kind: Deployment
metadata: {name: vision, labels: {tier: vision}}
spec:
  selector: {matchLabels: {app: vision}}
  template:
    metadata: {labels: {app: vision}}
    spec:
      containers:
        - name: tutti
          image: tutti-thinker:cpu
          args: [tutti, stage, vision]
          env: # The ConfigMap's values are for the main model.
            - {name: TUTTI_DEVICE, value: cpu}
            - {name: TUTTI_KV_CACHE_MEMORY_BYTES, value: ""}
            - {name: TUTTI_MAX_MODEL_LEN, value: ""}
          resources: {requests: {cpu: 500m, memory: 2Gi}}
---
apiVersion: v1
kind: Service
metadata: {name: vision, labels: {tier: vision}}
spec: {selector: {app: vision}}
