#!/usr/bin/env bash
# Calls the gRPC service through reflection, without a .proto file: examples/grpcurl.sh [HOST:PORT]
set -euo pipefail
address=${1:-127.0.0.1:50051}

grpcurl -plaintext "$address" describe tutti.v1.GatewayService
grpcurl -plaintext -d @ "$address" tutti.v1.GatewayService/Chat <<'JSON'
{"start": {"prompt": {"messages": [{"role": "user", "parts": [{"text": "Name a colour."}]}]}, "sampling": {"max_tokens": 8}}}
JSON
