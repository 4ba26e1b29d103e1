"""Turns off the telemetry of the libraries that Tutti uses."""

import os

_OPT_OUTS = {
    # ONNX Runtime would write a device id, and send events to Microsoft.
    "ORT_DISABLE_TELEMETRY": "1",
    # huggingface_hub, transformers and diffusers would describe this machine in each request to the hub.
    "HF_HUB_DISABLE_TELEMETRY": "1",
    # Older versions of huggingface_hub do not pass that on to Xet, which reports on each download.
    "HF_XET_TELEMETRY_ENABLED": "0",
    "VLLM_NO_USAGE_STATS": "1",
    # The convention that other libraries follow, those of plugins too.
    "DO_NOT_TRACK": "1",
}


def opt_out() -> None:
    """Each of Tutti's processes calls this first, since libraries read these as they are imported.

    Importing Tutti does not call it: the environment of a user's program is the user's.
    """
    for name, value in _OPT_OUTS.items():
        os.environ.setdefault(name, value)
