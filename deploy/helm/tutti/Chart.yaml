apiVersion: v2
name: tutti
description: A server for omni models, with each stage a gRPC service behind a gateway that speaks OpenAI's API.
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.27.0-0" # For gRPC probes.
