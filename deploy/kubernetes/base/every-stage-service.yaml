apiVersion: v1
kind: Service
metadata: {name: any}
spec:
  clusterIP: None # One DNS record for each pod: the gateway balances the load, and Prometheus scrapes every pod.
  publishNotReadyAddresses: true # The gateway checks each pod itself, to distinguish loading from down.
  ports:
    - {name: grpc, port: 50060}
    - {name: metrics, port: 9400}
