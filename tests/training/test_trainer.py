import numpy as np
import pytest
import torch
from torch import nn

from mmrnet.errors import RunError
from mmrnet.model.recipe import TrainingConfig
from mmrnet.training import trainer
from mmrnet.training.batches import BagBatches
from mmrnet.training.device import seeded

LABELS = np.array([0, 1] * 6)


def draw(patient, count, rng):
    return (rng.normal(size=(count, 3)) + 2 * LABELS[patient]).astype(np.float32)


def loss(outputs, labels):
    return ((outputs.mean(dim=(1, 2)) - labels) ** 2).mean()


class Greedy(nn.Module):
    """Asks the allocator for a petabyte when it is given more than two bags."""

    def forward(self, bags):
        torch.empty(10**15 * (len(bags) > 2))
        return bags


class FailsOnceBackwards(nn.Module):
    """Raises in its first backward pass, as a library that cannot get its workspace does."""

    def __init__(self):
        super().__init__()
        self.messages = ["CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate`"]

    def forward(self, bags):
        bags = bags.clone().requires_grad_()
        bags.register_hook(self.fail)
        return bags

    def fail(self, gradient):
        if self.messages:
            raise RuntimeError(self.messages.pop())


def train(
    folder, *, first=nn.Identity, dropout=0.0, on_step=lambda step: None, device="cpu", **changes
):
    values = {"epochs": 4, "batch_size": 16, "images_per_patient": 8, "mixed_precision": False}
    config = TrainingConfig(**{**values, "learning_rate": 0.01, **changes})
    with seeded(1):
        module = nn.Sequential(first(), nn.Linear(3, 8), nn.Dropout(dropout), nn.Linear(8, 1))
    batches = BagBatches(draw, np.arange(12), LABELS, config, seed=0)
    history = trainer.fit(
        module,
        batches,
        loss,
        config,
        held_out=batches,
        seed=0,
        checkpoint=folder / "checkpoint",
        device=torch.device(device),
        on_step=on_step,
    )
    return nn.utils.parameters_to_vector(module.parameters()).detach().numpy(), history


def test_a_batch_taken_in_uneven_passes_gives_the_same_weights(tmp_path):
    whole, history = train(tmp_path, batch_size=20)
    assert train(tmp_path, batch_size=20, images_per_pass=8)[0] == pytest.approx(whole, abs=1e-6)
    assert history[-1]["training"] < history[0]["training"]


def test_running_out_of_memory_gives_more_passes_and_the_same_weights(tmp_path, caplog):
    whole = train(tmp_path, batch_size=20)[0]
    assert train(tmp_path, batch_size=20, first=Greedy)[0] == pytest.approx(whole, abs=1e-6)
    assert "Out of memory" in caplog.text


def test_a_run_stopped_inside_an_epoch_resumes_to_the_same_weights(tmp_path, monkeypatch):
    monkeypatch.setattr(trainer, "CHECKPOINT_EVERY_S", 0)
    unbroken = train(tmp_path / "a", dropout=0.5)

    def stop(step):
        if step == 15:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train(tmp_path / "b", dropout=0.5, on_step=stop)
    steps = []
    resumed = train(tmp_path / "b", dropout=0.5, on_step=steps.append)
    assert steps[0] == 13  # Two epochs of six steps were saved.
    assert np.array_equal(resumed[0], unbroken[0])
    assert resumed[1] == unbroken[1]


def test_a_library_that_gets_no_workspace_gives_more_passes(tmp_path, caplog):
    weights = train(tmp_path, first=FailsOnceBackwards)[0]
    assert weights == pytest.approx(train(tmp_path)[0], abs=1e-6)
    assert "Out of memory" in caplog.text


def test_a_checkpoint_of_another_device_resumes_with_passes_that_fit_this_one(
    tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr(trainer, "CHECKPOINT_EVERY_S", 0)
    train(tmp_path, epochs=2, schedule="constant")
    saved = torch.load(tmp_path / "checkpoint")
    scaler = torch.amp.GradScaler("cpu").state_dict()
    saved |= {"device": ["cuda", 80 * 10**9], "rows": 1000, "scaler": scaler}
    torch.save(saved, tmp_path / "checkpoint")
    resumed = train(tmp_path, first=Greedy, images_per_pass=8, schedule="constant")[0]
    assert "Out of memory" not in caplog.text
    assert resumed == pytest.approx(train(tmp_path / "b", schedule="constant")[0], abs=1e-6)


def test_training_leaves_the_global_random_state_alone(tmp_path):
    before = torch.get_rng_state()
    train(tmp_path, dropout=0.5)
    assert torch.equal(torch.get_rng_state(), before)


def test_divergence_names_the_remedy(tmp_path):
    with pytest.raises(RunError, match="learning_rate"):
        train(tmp_path, learning_rate=1e6)


def test_shares_set_how_often_each_patient_is_drawn():
    config = TrainingConfig(batch_size=12, images_per_patient=4)
    shares = np.array([1.5, 0.75, 0.75])
    batches = BagBatches(draw, np.array([1, 2, 4]), LABELS, config, seed=0, shares=shares)
    assert np.mean([batches[step][1].numpy() for step in range(300)]) == pytest.approx(
        0.5, abs=0.03
    )


def test_an_epoch_takes_as_many_bags_from_every_patient_and_new_images_each_time():
    def tagged(patient, count, rng):
        return np.column_stack([np.full(count, patient), rng.random(count)])

    config = TrainingConfig(batch_size=12, images_per_patient=8)
    batches = BagBatches(tagged, np.array([1, 4, 7]), LABELS, config, seed=0)
    bags = np.concatenate([batches[step][0] for step in range(2 * len(batches))])
    assert sorted(bags[:6, 0, 0]) == sorted(bags[6:, 0, 0]) == [1, 1, 4, 4, 7, 7]
    assert len(np.unique(bags[..., 1])) == 48
    assert batches[0][1].tolist() == LABELS[bags[:3, 0, 0].astype(int)].tolist()
