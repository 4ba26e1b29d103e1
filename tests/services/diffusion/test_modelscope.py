"""A pipeline from a loopback ModelScope."""

from tests.support.mirror import files_in
from tests.support.modelscope import modelscope_with
from tests.support.pipelines import tiny_lcm
from tutti import catalogue
from tutti_diffusion.loading.files import fetch


def test_each_component_comes_in_one_format(tmp_path, monkeypatch):
    needed = files_in(tiny_lcm())
    needed["vae/diffusion_pytorch_model.bin"] = needed.pop("vae/diffusion_pytorch_model.safetensors")
    others = (
        "whole.safetensors",
        "unet/diffusion_pytorch_model.bin",
        "unet/model.onnx",
        "vae_decoder/config.json",
    )
    others += (
        "unet/diffusion_pytorch_model.fp16.safetensors",
        "vae/diffusion_pytorch_model.fp16.safetensors",
    )
    with modelscope_with({"org/lcm": needed | dict.fromkeys(others, b"unused")}, tmp_path) as hub:
        for variable, value in hub.variables.items():
            monkeypatch.setenv(variable, value)
        assert files_in(fetch(catalogue.resolve("org/lcm"))) == needed
        hub.status = 503
        assert files_in(fetch(catalogue.resolve("org/lcm"))) == needed
