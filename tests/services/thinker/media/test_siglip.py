import pytest
import safetensors.torch
import torch
from transformers.models.idefics3.modeling_idefics3 import Idefics3VisionConfig, Idefics3VisionTransformer

from tutti.errors import SetupError
from tutti.hub import ModelFiles
from tutti.settings import ComputeSettings
from tutti_runtime.backends import select_backend
from tutti_runtime.checkpoints.reader import Checkpoint
from tutti_thinker.media.siglip import SiglipTower

# As in the 2.2B model, the heads are of an odd size and the patches do not fill the tile.
CONFIG = {"hidden_size": 72, "intermediate_size": 100, "num_hidden_layers": 2, "num_attention_heads": 3}
CONFIG |= {"image_size": 118, "patch_size": 14}


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    torch.manual_seed(0)
    module, folder = Idefics3VisionTransformer(Idefics3VisionConfig(**CONFIG)), tmp_path_factory.mktemp("v")
    for parameter in module.requires_grad_(False).parameters():
        parameter.add_(torch.randn_like(parameter), alpha=0.05)
    weights = {f"tower.{name}": value for name, value in module.state_dict().items()}
    safetensors.torch.save_file(weights, folder / "model.safetensors")
    return module.eval(), ModelFiles(str(folder))


@pytest.mark.parametrize(
    ("settings", "tolerance"),
    [
        ({"device": "torch:cpu"}, 1e-4),
        ({"device": "cpu"}, 1e-4),
        ({"device": "cpu", "dtype": "bfloat16"}, 0.05),
        ({"device": "cpu", "quantization": "int8"}, 0.1),
    ],
    ids=str,
)
def test_the_tower_matches_transformers(reference, settings, tolerance):
    module, files = reference
    checkpoint, pixels = Checkpoint(files), torch.randn(2, 3, 118, 118)
    tower = SiglipTower(CONFIG, checkpoint, "tower.", select_backend(ComputeSettings(**settings)))
    checkpoint.finish()
    torch.testing.assert_close(tower(pixels), module(pixels).last_hidden_state, rtol=0, atol=tolerance)


def test_another_activation_is_refused(reference):
    backend = select_backend(ComputeSettings(device="torch:cpu"))
    with pytest.raises(SetupError, match=r"hidden_act .relu."):
        SiglipTower(CONFIG | {"hidden_act": "relu"}, Checkpoint(reference[1]), "tower.", backend)
