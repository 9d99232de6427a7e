from copy import deepcopy

import numpy as np
import pandas as pd
import pytest
import torch
from cohorts import CHEAP, write_cohort
from torch import nn

import mmrnet
from mmrnet.errors import RunError
from mmrnet.inference.quantisation import quantise, quantised, rank_layers, without_sensitive_layers
from mmrnet.inference.runtime import faster_runtimes
from mmrnet.model.encoder import new_encoder
from mmrnet.model.recipe import NetworkConfig
from mmrnet.training import precision_checks as precision
from mmrnet.training.device import seeded

needs_vnni = pytest.mark.skipif("openvino-int8" not in faster_runtimes(), reason="needs VNNI")


def test_compensated_rounding_beats_plain_rounding_on_correlated_inputs():
    with seeded(0):
        layer = nn.Sequential(nn.Linear(96, 32))
        inputs = torch.randn(512, 8) @ torch.randn(8, 96) + 0.05 * torch.randn(512, 96)
    layer.mean = torch.zeros(1)
    arrays, weight = quantise(layer, inputs.numpy()), layer[0].weight.detach()
    fitted = arrays["0:weight"] * arrays["0:steps"][:, None] * arrays["0:gain"]
    steps = weight.abs().amax(dim=1, keepdim=True) / 127
    errors = [
        (inputs @ (one - weight).T).std() for one in (fitted, (weight / steps).round() * steps)
    ]
    assert errors[0] < errors[1] / 2
    expected = layer(inputs).detach()
    assert (quantised(layer, arrays)(inputs) - expected).std() < 0.02 * expected.std()


def test_the_layer_that_is_most_sensitive_to_rounding_stays_in_float32():
    with seeded(0):
        layers = nn.Sequential(*(nn.Linear(32, 32) for _ in range(3)))
        inputs = torch.randn(256, 32)
    with torch.no_grad():  # The middle layer's inputs ride on an offset that uses up their range.
        layers[0].bias += 100
        layers[1].bias -= 100 * layers[1].weight.sum(dim=1)
    layers.mean, expected = torch.zeros(1), layers(inputs).detach()
    arrays = quantise(layers, inputs.numpy())
    ranking = rank_layers(layers, arrays, inputs.numpy())
    assert next(iter(ranking)) == "1"
    assert list(ranking.values()) == pytest.approx([1 / 3] * 3)
    forms = (
        quantised(deepcopy(layers), without_sensitive_layers(arrays, ranking, share))
        for share in (0, 0.4)
    )
    full, partial = ((form(inputs) - expected).std() for form in forms)
    assert partial < full / 10


@pytest.fixture
def train(tmp_path, monkeypatch):
    monkeypatch.setattr(precision, "MIN_ENCODER_BYTES", 0)
    write_cohort(tmp_path, patients=30)

    def run(**settings):
        mmrnet.train(
            tmp_path / "cohort.csv", tmp_path / "run", recipe="ct-quick", settings=CHEAP | settings
        )
        return pd.read_csv(tmp_path / "run/predictions.csv").iloc[0]

    return run


@needs_vnni
def test_int8_is_used_once_it_passes_but_never_decides_a_close_call(train, tmp_path):
    tested = train()
    model, reference = (mmrnet.load_model(tmp_path / "run", runtime=n) for n in ("auto", "float32"))
    fast, exact = (one.predict(tested["path"])[0].probability for one in (model, reference))
    assert exact == pytest.approx(tested["probability"], abs=1e-6)
    assert 0 < abs(fast - exact) <= 0.02
    close = model.manifest.decision.model_copy(update={"threshold": (fast + exact) / 2})
    model.manifest = model.manifest.model_copy(update={"decision": close})
    assert model.predict(tested["path"])[0].probability == exact
    assert "openvino-int8: allowed" in (tmp_path / "run/report.html").read_text("utf-8")


@needs_vnni
def test_int8_that_moves_the_scores_is_left_out_and_cannot_be_forced(train, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "mmrnet.inference.quantisation.HEADROOM", 0.05
    )  # Clips nearly every activation.
    tested = train()
    model = mmrnet.load_model(tmp_path / "run")
    assert not model.manifest.precisions["openvino-int8"].passed
    assert not np.any(["int8" in name for name in model.files])
    with pytest.raises(RunError, match="has not passed"):
        mmrnet.load_model(tmp_path / "run", runtime="openvino-int8").predict(tested["path"])


@pytest.mark.parametrize("name", ["test_convnext", "test_efficientnet", "test_vit"])
def test_skipping_sensitive_layers_brings_other_kinds_of_network_nearer_to_float32(name):
    images = np.random.default_rng(0).integers(0, 256, (8, 64, 64, 3), dtype=np.uint8)
    with seeded(0):
        config = NetworkConfig(name=name, pretrained=False, features="stages")
        encoder = new_encoder(config, (64, 64, 3))
    arrays, expected = quantise(encoder, images), encoder(torch.tensor(images)).detach()
    ranking = rank_layers(encoder, arrays, images)
    forms = (
        quantised(deepcopy(encoder), without_sensitive_layers(arrays, ranking, share))
        for share in (0, 0.6)
    )
    full, partial = (
        ((form(torch.tensor(images)) - expected) / expected.std(0)).std() for form in forms
    )
    assert partial < full
