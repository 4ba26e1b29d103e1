"""What every stage shares: the host, the engine, the layers and the back ends."""

from tutti_runtime import aliases

aliases.install()
