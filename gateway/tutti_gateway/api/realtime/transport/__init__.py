"""How a Realtime session reaches its client: a WebSocket, or a WebRTC call."""
