from itertools import product

import numpy as np
import pytest
import timm
import torch

from mmrnet.errors import RecipeError
from mmrnet.inference.runtime import open_runtime
from mmrnet.inference.saved_encoder import SavedEncoder
from mmrnet.model.encoder import new_encoder, save_weights
from mmrnet.model.recipe import NetworkConfig
from mmrnet.storage import checksum
from wsi_bridge.nat import NeighbourhoodAttention


def attend_one_by_one(layer, image):
    """Equations 1 to 3 of the paper, for one map (height, width, channels)."""
    height, width, channels = image.shape
    k, size = layer.kernel, channels // layer.heads
    query, key, value = layer.qkv(image).reshape(height, width, 3, layer.heads, size).unbind(2)
    out = torch.zeros_like(query)

    def nearest(position, length):
        return sorted(range(length), key=lambda other: abs(other - position))[:k]

    for y, x, head in product(range(height), range(width), range(layer.heads)):
        v, u = torch.tensor(list(product(nearest(y, height), nearest(x, width)))).T
        logits = key[v, u, head] @ query[y, x, head] / size**0.5
        logits = logits + layer.rpb[head, v - y + k - 1, u - x + k - 1]
        out[y, x, head] = logits.softmax(0) @ value[v, u, head]
    return layer.proj(out.flatten(2))


def biased_layer(kernel):
    torch.manual_seed(0)
    layer = NeighbourhoodAttention(8, 2, kernel).double()
    torch.nn.init.normal_(layer.rpb)
    return layer


@pytest.mark.parametrize(
    ("kernel", "shape"), [(3, (3, 3)), (3, (7, 11)), (7, (8, 22)), (5, (9, 5))]
)
def test_attention_and_its_bias_gradient_match_a_direct_loop(kernel, shape):
    layer = biased_layer(kernel)
    maps = torch.randn(2, *shape, 8, dtype=torch.float64)
    found, expected = layer(maps)[1], attend_one_by_one(layer, maps[1])
    torch.testing.assert_close(found, expected)
    gradients = [torch.autograd.grad(out.square().sum(), layer.rpb) for out in (found, expected)]
    torch.testing.assert_close(*gradients)


def test_a_map_smaller_than_the_window_is_padded_with_zeros():
    layer = biased_layer(5)
    padded = torch.zeros(5, 6, 8, dtype=torch.float64)
    padded[:2] = torch.randn(2, 6, 8)
    torch.testing.assert_close(layer(padded[None, :2])[0], attend_one_by_one(layer, padded)[:2])


@pytest.mark.parametrize(("name", "millions"), [("nat_mini", 20.0), ("nat_tiny", 27.9)])
def test_networks_have_the_published_size_and_parameter_names(name, millions):
    with torch.device("meta"):
        weights = timm.create_model(name).state_dict()
    assert round(sum(weight.numel() for weight in weights.values()) / 1e6, 1) == millions
    assert weights["patch_embed.proj.1.weight"].shape == (64, 32, 3, 3)
    assert weights["levels.2.blocks.5.attn.rpb"].shape == (8, 13, 13)
    assert weights["levels.0.blocks.0.mlp.fc1.weight"].shape == (192, 64)
    assert weights["levels.2.downsample.reduction.weight"].shape == (512, 256, 3, 3)


def test_a_checkpoint_with_a_head_becomes_an_encoder_that_openvino_runs(tmp_path):
    published = timm.create_model("nat_test")
    for name, weight in published.named_parameters():
        if name.endswith(("rpb", "qkv.weight", "proj.weight")):
            torch.nn.init.normal_(weight, std=0.5)
    torch.save(published.state_dict(), tmp_path / "nat.pth")
    config = NetworkConfig(name="nat_test", weights=tmp_path / "nat.pth")
    encoder = new_encoder(config, (40, 40, 3))
    assert torch.equal(
        encoder.backbone.levels[1].blocks[0].attn.rpb, published.levels[1].blocks[0].attn.rpb
    )

    file = tmp_path / "encoder.safetensors"
    save_weights(encoder, file)
    saved = SavedEncoder(weights=file, checksum=checksum(file), image_shape=(40, 40, 3))
    images = np.random.default_rng(0).integers(256, size=(3, 40, 40, 3), dtype=np.uint8)
    expected = open_runtime(saved, "torch")(images)
    assert expected.shape == (3, 32)
    np.testing.assert_allclose(open_runtime(saved, "openvino-float32")(images), expected, atol=1e-4)


def test_asking_for_pretrained_weights_says_how_to_give_them():
    with pytest.raises(RecipeError, match=r"network\.weights=FILE"):
        new_encoder(NetworkConfig(name="nat_test"), (32, 32, 3))
