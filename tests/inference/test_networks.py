import shutil

import numpy as np
import pytest
import timm
import torch
from safetensors.torch import save_file
from scipy.special import expit

from mmrnet.errors import RecipeError
from mmrnet.inference.runtime import open_runtime
from mmrnet.inference.saved_encoder import SavedEncoder
from mmrnet.model.encoder import load_encoder, new_encoder, save_weights
from mmrnet.model.head import Head
from mmrnet.model.recipe import AugmentConfig, HeadConfig, NetworkConfig
from mmrnet.storage import cache_folder, checksum
from mmrnet.training.augmentation import augmented, augmented_copy
from mmrnet.training.device import seeded

SHAPE = (64, 64, 1)
IMAGES = np.random.default_rng(0).integers(0, 256, (5, *SHAPE), dtype=np.uint8)


def saved(folder, name):
    file = folder / "encoder.safetensors"
    save_weights(new_encoder(NetworkConfig(name=name, pretrained=False), SHAPE), file)
    return SavedEncoder(weights=file, checksum=checksum(file), image_shape=SHAPE)


@pytest.mark.parametrize("name", ["test_resnet", "test_vit", "test_efficientnet"])
def test_openvino_agrees_with_torch_also_from_its_cache(tmp_path, name):
    encoder = saved(tmp_path, name)
    reference = open_runtime(encoder, "torch")(IMAGES)
    converted = open_runtime(encoder, "openvino-float32")(IMAGES)
    encoder.weights.unlink()
    assert converted == pytest.approx(reference, abs=1e-4 * float(abs(reference).max()))
    assert np.array_equal(open_runtime(encoder, "openvino-float32")(IMAGES), converted)


def test_a_damaged_converted_network_is_made_again(tmp_path, monkeypatch):
    monkeypatch.setenv("MMRNET_CACHE", str(tmp_path))
    encoder = saved(tmp_path, "test_resnet")
    expected = open_runtime(encoder, "openvino-float32")(IMAGES)
    (file,) = cache_folder("compiled").glob("*.blob")
    file.write_bytes(bytes(file.stat().st_size))
    assert np.array_equal(open_runtime(encoder, "openvino-float32")(IMAGES), expected)


def test_a_network_from_a_folder_loads_without_it(tmp_path):
    from timm.models._hub import save_for_hf

    network = timm.create_model("test_vit", depth=1).eval()
    save_for_hf(network, tmp_path / "hub", model_args={"depth": 1}, safe_serialization=True)
    encoder = new_encoder(NetworkConfig(name=f"local-dir:{tmp_path / 'hub'}"), SHAPE)
    save_weights(encoder, tmp_path / "e.safetensors")
    shutil.rmtree(tmp_path / "hub")
    (block,) = load_encoder(tmp_path / "e.safetensors").backbone.blocks
    assert torch.equal(block.mlp.fc1.weight, network.blocks[0].mlp.fc1.weight)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_cuda_half_precision_agrees_with_torch(tmp_path):
    encoder = saved(tmp_path, "resnet18")
    reference = open_runtime(encoder, "torch")(IMAGES)
    tolerance = 0.01 * float(abs(reference).max())
    assert open_runtime(encoder, "cuda-float16", ["cuda-float16"])(IMAGES) == pytest.approx(
        reference, abs=tolerance
    )


def test_vgg19_gives_the_features_before_its_classifier():
    with torch.device("meta"):
        encoder = new_encoder(NetworkConfig(name="vgg19", pretrained=False), (224, 224, 1))
        assert encoder.width((224, 224, 1)) == 4096


def test_a_weights_file_gives_timms_own_features_for_a_grey_image(tmp_path):
    network = timm.create_model("test_resnet").eval()
    save_file(network.state_dict(), tmp_path / "w.safetensors")
    config = NetworkConfig(name="test_resnet", weights=tmp_path / "w.safetensors")
    mean, std = (torch.tensor(network.pretrained_cfg[k]).view(3, 1, 1) for k in ("mean", "std"))
    rgb = torch.from_numpy(IMAGES[..., 0])[:, None].repeat(1, 3, 1, 1) / 255
    with torch.no_grad():
        expected = network.forward_head(network.forward_features((rgb - mean) / std), True)
        assert torch.allclose(
            new_encoder(config, SHAPE)(torch.from_numpy(IMAGES)), expected, atol=1e-5
        )


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"name": "resnet1001"}, "timm has no network 'resnet1001'"),
        ({"name": "resnet18.nonsense"}, "resnet18.nonsense"),
        ({"name": "resnet18", "weights": "absent.pt"}, "no file absent.pt"),
        ({"name": "inception_v3"}, "cannot take images of 64 px"),
    ],
)
def test_a_network_that_cannot_be_built_is_a_recipe_error(config, message):
    with pytest.raises(RecipeError, match=message):
        new_encoder(NetworkConfig(pretrained=False, **config), SHAPE)


@pytest.mark.parametrize(
    ("pooling", "expected"),
    [
        ("mean", expit([-2, 0, 1, 3]).mean()),
        ("weighted", expit([-2, -2, -2, 0, 1, 3]).mean()),
        ("top-k", expit(2)),
        ("attention", expit(0.5)),
    ],
)
def test_pooling_matches_a_hand_calculation(pooling, expected):
    head = Head(HeadConfig(pooling=pooling, top_fraction=0.5), 1).requires_grad_(False)
    for weight in head.parameters():
        weight.zero_()  # Attention is then equal.
    head.score.weight.fill_(1)
    head = head.saved()
    assert head.view_score(
        head.image_logits(np.float32([[-2], [0], [1], [3]])), [3, 1, 1, 1]
    ) == pytest.approx(expected)


@pytest.mark.parametrize("pooling", ["attention", "top-k"])
def test_a_saved_head_gives_what_torchs_own_layers_give(pooling):
    torch.manual_seed(0)
    head = Head(HeadConfig(pooling=pooling, hidden=(7, 5), top_fraction=0.3), 6)
    features = 3 * torch.randn(10, 6)
    hidden = head.hidden[1](head.hidden[0](features).relu()).relu()
    logits = head.score(hidden)[:, 0]
    is_top = pooling == "top-k"
    logit = logits.topk(3).values.mean() if is_top else logits @ head.gate(hidden)[:, 0].softmax(0)
    saved = head.saved()
    assert head(features[None]).item() == pytest.approx(logit.item(), abs=1e-6)
    score = saved.view_score(saved.image_logits(features.numpy()))
    assert score == pytest.approx(logit.sigmoid().item(), abs=1e-6)


def test_colour_changes_keep_grey_and_flips_and_blur_keep_the_mean():
    still = {"rotate_deg": 0, "shift": 0, "zoom": 0, "brightness": 0, "contrast": 0}
    images = torch.from_numpy(IMAGES.clip(1).repeat(3, axis=-1))
    assert torch.allclose(
        augmented(images, AugmentConfig(**still, saturation=0.5, hue=0.3)),
        images.float(),
        atol=0.01,
    )
    with seeded(0):
        changed = augmented(images, AugmentConfig(**still, flip=True, blur_px=2))
    assert changed.mean().item() == pytest.approx(images.float().mean().item(), abs=0.5)
    assert changed.std() < images.float().std()


def test_restaining_changes_the_amount_of_a_stain_within_its_limit_and_leaves_glass_white():
    haematoxylin = np.array([0.56, 0.72, 0.41])
    images = np.full((200, 2, 2, 3), 255, np.uint8)
    images[:, 0] = (255 * np.exp(-haematoxylin)).round()
    config = AugmentConfig(rotate_deg=0, shift=0, zoom=0, brightness=0, contrast=0, stain=0.3)
    changed = augmented_copy(images, config)
    amounts = -np.log(changed[:, 0, 0] / 255) @ haematoxylin / (haematoxylin @ haematoxylin)
    assert np.quantile(np.log(amounts), [0.1, 0.9]) == pytest.approx([-0.24, 0.24], abs=0.05)
    assert (changed[:, 1] == 255).all()
    np.testing.assert_array_equal(augmented_copy(images, config), changed)


def test_spreads_are_the_standard_deviations_of_a_transformers_tokens():
    config = NetworkConfig(name="test_vit", pretrained=False, features="spreads")
    encoder, images = new_encoder(config, SHAPE), torch.from_numpy(IMAGES)
    blocks = []
    for block in encoder.backbone.blocks:
        block.register_forward_hook(lambda _, __, tokens: blocks.append(tokens[:, 1:]))
    features = encoder(images)
    expected = torch.cat([tokens.std(dim=1, correction=0) for tokens in blocks[::-1]], dim=1)
    assert torch.allclose(features[:, encoder.backbone.embed_dim :], expected, atol=1e-4)


def test_only_the_last_share_of_a_network_is_trainable():
    config = NetworkConfig(name="resnet18", pretrained=False, trainable_share=0.25)
    tuned = [name for name, w in new_encoder(config, SHAPE).named_parameters() if w.requires_grad]
    assert {name.split(".")[1] for name in tuned} == {"layer4"}


def test_augmentation_changes_each_image_in_its_own_way_and_none_when_off():
    images = torch.from_numpy(IMAGES[:1]).repeat(2, 1, 1, 1)
    off = AugmentConfig(rotate_deg=0, shift=0, zoom=0, brightness=0, contrast=0)
    assert torch.allclose(augmented(images, off), images.float(), atol=0.01)
    assert not torch.allclose(*augmented(images, AugmentConfig()), atol=10)
