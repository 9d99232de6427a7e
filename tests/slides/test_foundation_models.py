import huggingface_hub.constants
import numpy as np
import pytest
import timm
import torch
from timm.layers import SwiGLUPacked

import mmrnet
import wsi_bridge.foundation_models  # noqa: F401
from mmrnet.errors import RecipeError
from mmrnet.model.encoder import load_encoder, new_encoder, save_weights

IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
SWIGLU = {"mlp_layer": SwiGLUPacked, "act_layer": torch.nn.SiLU}
# The makers' own calls of timm, their colours, and their stated millions of parameters.
CARDS = {
    "uni": ("vit_large_patch16_224", {}, IMAGENET, 303),
    "virchow2": (
        "vit_huge_patch14_224",
        {"reg_tokens": 4, "mlp_ratio": 5.3375, "global_pool": "", **SWIGLU},
        IMAGENET,
        631,
    ),
    "h-optimus-0": (
        "vit_giant_patch14_reg4_dinov2",
        {},
        ((0.707223, 0.578729, 0.703617), (0.211883, 0.230117, 0.177517)),
        1135,
    ),
    "prov-gigapath": ("vit_giant_patch14_dinov2", {"patch_size": 16}, IMAGENET, 1135),
}
NARROW = {"depth": 1, "embed_dim": 48}


def makers_network(name, **changes):
    architecture, arguments, *_ = CARDS[name]
    common = {"img_size": 224, "init_values": 1e-5, "num_classes": 0}
    return timm.create_model(architecture, **common, **arguments, **changes).eval()


def network_of(name, **settings):
    return mmrnet.load_recipe(f"slide-{name}", {"network": settings}).network


@pytest.mark.parametrize("name", CARDS)
def test_the_full_network_has_the_makers_weights_by_name_and_shape(name):
    with torch.device("meta"):
        pair = timm.create_model(network_of(name).name), makers_network(name)
    ours, theirs = ({key: one.shape for key, one in net.state_dict().items()} for net in pair)
    assert ours == theirs
    assert round(sum(shape.numel() for shape in ours.values()) / 1e6) == CARDS[name][3]


@pytest.mark.parametrize("name", CARDS)
def test_a_narrow_copy_gives_the_features_of_the_model_card(name, tmp_path):
    theirs, generator = makers_network(name, **NARROW), torch.Generator().manual_seed(0)
    for weight in theirs.requires_grad_(False).parameters():
        weight.normal_(std=0.2, generator=generator)
    torch.save(theirs.state_dict(), tmp_path / "pytorch_model.bin")
    config = network_of(name, weights=tmp_path / "pytorch_model.bin", arguments=NARROW)
    save_weights(new_encoder(config, (224, 224, 3)), tmp_path / "encoder.safetensors")

    images = torch.randint(256, (2, 224, 224, 3), generator=generator)
    mean, std = map(torch.tensor, CARDS[name][2])
    expected = theirs(((images / 255 - mean) / std).permute(0, 3, 1, 2))
    if name == "virchow2":
        expected = torch.cat([expected[:, 0], expected[:, 5:].mean(1)], dim=-1)
    found = load_encoder(tmp_path / "encoder.safetensors")(images).detach()
    np.testing.assert_allclose(found, expected, atol=1e-4)


def test_weights_that_cannot_be_downloaded_say_how_to_get_access(monkeypatch, tmp_path):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(RecipeError, match=r"access to MahmoodLab/UNI.*HF_TOKEN.*network\.weights"):
        new_encoder(network_of("uni", arguments=NARROW), (224, 224, 3))
