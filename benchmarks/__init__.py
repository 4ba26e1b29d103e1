"""Tutti beside its peers, in one run. docs/performance.md has the method and the figures."""

from tutti import telemetry

# Before any benchmark imports a library. The peers' processes inherit it.
telemetry.opt_out()
