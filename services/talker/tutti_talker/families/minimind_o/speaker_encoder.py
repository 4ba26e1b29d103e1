"""CAM++, which computes a recording's speaker embedding. It runs once for each recording, on the host."""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.audio_utils import mel_filter_bank

RATE = 16_000
# The layers in each densely connected block, and their dilation.
_BLOCKS = ((12, 1), (24, 2), (16, 2))
_SEGMENT_FRAMES = 100


def log_mel(samples: Tensor) -> Tensor:
    """[80, time], as MiniMind-O's authors compute it. CAM++ itself was trained on Kaldi's filterbank."""
    spectrum = torch.stft(samples, 512, 160, 400, torch.hann_window(400), return_complex=True)
    filters = mel_filter_bank(257, 80, 20, 7600, RATE, norm="slaney", mel_scale="slaney")
    mel = (torch.from_numpy(filters).float().T @ spectrum.abs().square()).clamp(min=1e-10).log()
    return mel - mel.mean(1, keepdim=True)


class CamPlusPlus:
    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        self._weights = {name: tensor.float() for name, tensor in weights.items()}

    def __call__(self, mel: Tensor) -> Tensor:
        x = self._head(mel[None, None]).flatten(1, 2)
        x = self._convolve(x, "xvector.tdnn.linear", stride=2)
        x = self._activate(x, "xvector.tdnn.nonlinear")
        for block, (layers, dilation) in enumerate(_BLOCKS, 1):
            for layer in range(1, layers + 1):
                x = torch.cat((x, self._masked(x, f"xvector.block{block}.tdnnd{layer}", dilation)), dim=1)
            x = self._activate(x, f"xvector.transit{block}.nonlinear")
            x = self._convolve(x, f"xvector.transit{block}.linear")
        x = self._activate(x, "xvector.out_nonlinear")
        x = self._convolve(torch.cat((x.mean(2), x.std(2)), dim=1)[:, :, None], "xvector.dense.linear")
        return self._norm(x, "xvector.dense.nonlinear.batchnorm").flatten()

    def _head(self, x: Tensor) -> Tensor:
        """Treats the mel as an image, and halves its height three times."""
        x = self._filter(x, "head.conv1", "head.bn1").relu()
        for name in ("head.layer1", "head.layer2"):
            skip = self._filter(x, f"{name}.0.shortcut.0", f"{name}.0.shortcut.1", stride=2)
            x = self._residual(x, skip, f"{name}.0", stride=2)
            x = self._residual(x, x, f"{name}.1", stride=1)
        return self._filter(x, "head.conv2", "head.bn2", stride=2).relu()

    def _residual(self, x: Tensor, skip: Tensor, name: str, stride: int) -> Tensor:
        x = self._filter(x, f"{name}.conv1", f"{name}.bn1", stride).relu()
        return (skip + self._filter(x, f"{name}.conv2", f"{name}.bn2")).relu()

    def _masked(self, x: Tensor, name: str, dilation: int) -> Tensor:
        """New channels, gated by the means of the whole recording and of each frame's own segment."""
        x = self._convolve(self._activate(x, f"{name}.nonlinear1"), f"{name}.linear1")
        x = self._activate(x, f"{name}.nonlinear2")
        segments = [part.mean(2, keepdim=True).expand_as(part) for part in x.split(_SEGMENT_FRAMES, dim=2)]
        context = x.mean(2, keepdim=True) + torch.cat(segments, dim=2)
        context = self._convolve(context, f"{name}.cam_layer.linear1").relu()
        gate = self._convolve(context, f"{name}.cam_layer.linear2").sigmoid()
        return gate * self._convolve(x, f"{name}.cam_layer.linear_local", dilation=dilation)

    def _filter(self, x: Tensor, name: str, norm: str, stride: int = 1) -> Tensor:
        weight = self._weights[f"{name}.weight"]
        return self._norm(F.conv2d(x, weight, None, (stride, 1), weight.shape[2] // 2), norm)

    def _convolve(self, x: Tensor, name: str, stride: int = 1, dilation: int = 1) -> Tensor:
        weight, bias = self._weights[f"{name}.weight"], self._weights.get(f"{name}.bias")
        return F.conv1d(x, weight, bias, stride, weight.shape[2] // 2 * dilation, dilation)

    def _activate(self, x: Tensor, name: str) -> Tensor:
        return self._norm(x, f"{name}.batchnorm").relu()

    def _norm(self, x: Tensor, name: str) -> Tensor:
        mean, variance = self._weights[f"{name}.running_mean"], self._weights[f"{name}.running_var"]
        scale, shift = self._weights.get(f"{name}.weight"), self._weights.get(f"{name}.bias")
        return F.batch_norm(x, mean, variance, scale, shift)
