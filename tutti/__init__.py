"""What every Tutti process shares: gRPC stubs, errors, settings and the command line. No torch."""

__version__ = "0.1.0"
