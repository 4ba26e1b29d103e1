apiVersion: apps/v1
kind: Deployment
metadata: {name: any}
spec:
  # The old pod drains only after the new pod is ready.
  strategy: {rollingUpdate: {maxSurge: 1, maxUnavailable: 0}}
  progressDeadlineSeconds: 7200 # Allows time for the first model download.
  template:
    spec:
      terminationGracePeriodSeconds: 135 # More than TUTTI_DRAIN_SECONDS.
      automountServiceAccountToken: false
      enableServiceLinks: false # A Service named "tutti" would set TUTTI_PORT.
      securityContext:
        runAsNonRoot: true
        fsGroup: 1000
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: tutti
          envFrom: [{configMapRef: {name: settings}}]
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
