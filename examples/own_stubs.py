"""A client generated from protos/, without installing Tutti. It needs grpcio and grpcio-tools.

mkdir stubs
python -m grpc_tools.protoc -Iprotos --python_out=stubs --grpc_python_out=stubs protos/tutti/v1/*.proto
PYTHONPATH=stubs python examples/own_stubs.py [HOST:PORT]
"""

import sys
from pathlib import Path

import grpc

from tutti.v1.gateway_pb2 import ChatRequest
from tutti.v1.gateway_pb2_grpc import GatewayServiceStub

start = {
    "prompt": {"messages": [{"role": "user", "parts": [{"text": "Why is the sky blue?"}]}]},
    "modalities": ["MODALITY_TEXT", "MODALITY_AUDIO"],
    "speech": {"format": "wav"},
    "sampling": {"max_tokens": 24},
}
address = sys.argv[1] if sys.argv[1:] else "127.0.0.1:50051"
with grpc.insecure_channel(address) as channel, Path("answer.wav").open("wb") as file:
    for event in GatewayServiceStub(channel).Chat(iter([ChatRequest(start=start)])):
        print(event.delta.text, end="", flush=True)
        file.write(event.audio)
print()
