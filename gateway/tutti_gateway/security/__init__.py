"""Who may call the gateway: API keys, origins, TLS and connection limits."""
