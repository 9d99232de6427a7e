"""A GPU that cannot be used costs nothing, and one that can gives the CPU's answers."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from cohorts import CHEAP, command, write_cohort
from torch import nn

import mmrnet
from mmrnet.model.encoder import Encoder
from mmrnet.model.recipe import TrainingConfig
from mmrnet.training import device, trainer
from mmrnet.training.batches import BagBatches

LABELS = np.array([0, 1] * 16)


def needs_gpu(test):
    absent = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
    return pytest.mark.gpu(absent(test))


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine whose CUDA does not start")
def test_a_card_that_is_counted_but_cannot_start_leaves_the_work_to_the_cpu():
    code = """
import torch
torch.cuda.device_count = lambda: 1  # As with a driver that is too old.
from mmrnet.gpus import best_device
from mmrnet.training.device import seeded
from mmrnet.inference.runtime import exact_runtime
with seeded(0):
    print(best_device(), exact_runtime())"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert done.stdout.startswith("cpu ")
    assert "cuda" not in done.stdout
    assert done.stderr.count("GPU 0 is not used, because a trial on it failed") == 1


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.head = Encoder("test_resnet", {}), nn.Linear(96, 1)

    def forward(self, bags):
        return self.head(self.encoder(bags.flatten(0, 1))).view(len(bags), -1).float().mean(1)


def draw(patient, count, rng):
    return rng.integers(0, 100 + 100 * LABELS[patient], (count, 32, 32, 1), np.uint8)


def train(folder, place, stop_at=None):
    def on_step(step):
        if step == stop_at:
            raise KeyboardInterrupt

    config = TrainingConfig(epochs=6, batch_size=32, images_per_patient=8, learning_rate=0.01)
    with device.seeded(0):
        module = Classifier()
    batches = BagBatches(draw, np.arange(len(LABELS)), LABELS, config, seed=0)
    history = trainer.fit(
        module,
        batches,
        nn.functional.binary_cross_entropy_with_logits,
        config,
        held_out=batches,
        seed=0,
        checkpoint=folder / "checkpoint",
        device=torch.device(place),
        on_step=on_step,
    )
    assert history[-1]["held_out"] < 0.2
    return nn.utils.parameters_to_vector(module.parameters()).detach()


@needs_gpu
@pytest.mark.parametrize(("first", "then"), [("cuda", "cuda"), ("cuda", "cpu"), ("cpu", "cuda")])
def test_a_stopped_run_resumes_on_either_device(first, then, tmp_path, monkeypatch):
    monkeypatch.setattr(trainer, "CHECKPOINT_EVERY_S", 0)
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path / "a", first, stop_at=20)
    resumed = train(tmp_path / "a", then)
    assert torch.equal(resumed, train(tmp_path / "b", then)) == (first == then)


@needs_gpu
def test_a_backward_pass_that_does_not_compile_runs_uncompiled(tmp_path, monkeypatch, caplog):
    from torch._dynamo.backends.common import aot_autograd

    def refuse(graph, inputs):
        raise RuntimeError("no kernel image")

    backend = aot_autograd(fw_compiler=lambda graph, inputs: graph, bw_compiler=refuse)
    compile_ = torch.compile
    monkeypatch.setattr(torch, "compile", lambda work, **_: compile_(work, backend=backend))
    monkeypatch.setattr(device, "WORTH_COMPILING_IMAGES", 0)
    train(tmp_path, "cuda")
    assert "Going on uncompiled" in caplog.text


@needs_gpu
def test_a_model_trained_on_a_gpu_answers_alike_on_the_cpu_when_the_gpu_is_full(tmp_path):
    write_cohort(tmp_path, patients=60)
    settings = CHEAP | {"network.frozen": False}
    mmrnet.train(tmp_path / "cohort.csv", tmp_path / "run", recipe="ct-demo", settings=settings)
    model = mmrnet.load_model(tmp_path / "run")
    (on_gpu,) = model.predict(tmp_path / "001.nii")
    assert model.start() == "cuda-float32"

    ballast = torch.empty(torch.cuda.mem_get_info()[0] - 10**9, dtype=torch.uint8, device="cuda")
    done = command("predict", tmp_path / "001.nii", "--model", tmp_path / "run")
    del ballast
    torch.cuda.empty_cache()
    assert "GPU 0" in done.stderr
    assert "The CPU does the work" in done.stderr
    assert f"{on_gpu.probability:.3f}" in done.stdout
