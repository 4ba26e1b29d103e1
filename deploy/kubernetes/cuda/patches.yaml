# Written by deploy/kubernetes/generate.py from the Helm chart. Change the chart, or patch this.
apiVersion: apps/v1
kind: Deployment
metadata: {name: code2wav}
spec:
  template:
    spec:
      tolerations:
      - {effect: NoSchedule, key: nvidia.com/gpu, operator: Exists}
      containers:
      - name: tutti
        image: tutti-code2wav:cuda
        env:
        - {name: TUTTI_DEVICE, value: cuda}
        - {name: TUTTI_SHARES_CARD_WITH, value: none}
        resources:
          limits: {nvidia.com/gpu: 1}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: diffusion}
spec:
  template:
    spec:
      tolerations:
      - {effect: NoSchedule, key: nvidia.com/gpu, operator: Exists}
      containers:
      - name: tutti
        image: tutti-diffusion:cuda
        env:
        - {name: TUTTI_DEVICE, value: cuda}
        - {name: TUTTI_SHARES_CARD_WITH, value: none}
        resources:
          limits: {nvidia.com/gpu: 1}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: talker}
spec:
  template:
    spec:
      tolerations:
      - {effect: NoSchedule, key: nvidia.com/gpu, operator: Exists}
      containers:
      - name: tutti
        image: tutti-talker:cuda
        env:
        - {name: TUTTI_DEVICE, value: cuda}
        - {name: TUTTI_SHARES_CARD_WITH, value: none}
        resources:
          limits: {nvidia.com/gpu: 1}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: thinker}
spec:
  template:
    spec:
      tolerations:
      - {effect: NoSchedule, key: nvidia.com/gpu, operator: Exists}
      containers:
      - name: tutti
        image: tutti-thinker:cuda
        env:
        - {name: TUTTI_DEVICE, value: cuda}
        - {name: TUTTI_SHARES_CARD_WITH, value: none}
        resources:
          limits: {nvidia.com/gpu: 1}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: vision}
spec:
  template:
    spec:
      containers:
      - {name: tutti, image: 'tutti-thinker:cuda'}
