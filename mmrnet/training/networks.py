"""Training one network, for one view and one fold, with a tuned or a frozen encoder."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from pathlib import Path

import numpy as np
import torch
from torch import nn

from mmrnet.execution import Pool
from mmrnet.gpus import best_device
from mmrnet.inference.runtime import open_runtime, torch_runtime
from mmrnet.inference.saved_encoder import SavedEncoder
from mmrnet.model.bag_head import BagHead
from mmrnet.model.cases import Bag, places_of, weights_of
from mmrnet.model.domain_gate import feature_moments
from mmrnet.model.encoder import Encoder, new_encoder, save_weights
from mmrnet.model.folder import SHARED_ENCODER, weight_names
from mmrnet.model.head import Head
from mmrnet.model.head_factory import new_head
from mmrnet.model.recipe import AugmentConfig, Recipe
from mmrnet.progress import Progress
from mmrnet.tables import Fold
from mmrnet.training.augmentation import augmented
from mmrnet.training.batches import BagBatches, Draw, size_matched
from mmrnet.training.device import seeded
from mmrnet.training.features import encode_cohort
from mmrnet.training.readings import Readings
from mmrnet.training.trainer import fit

STANDARDISING_PATIENTS = 1000


class Networks:
    """Trains and runs the networks of one cohort. A "patient" here is the index of a reading.

    A frozen encoder is saved in `work` and run over the cohort here, once; its networks are then
    heads alone. `strata` gives each patient's level of `training.balance_by`, or "", and `sites`
    their site.
    """

    def __init__(
        self,
        recipe: Recipe,
        readings: Readings,
        labels: np.ndarray,
        *,
        strata: Sequence[str],
        sites: Sequence[str],
        work: Path,
        pool: Pool,
        progress: Progress,
    ) -> None:
        self.recipe, self.readings, self.labels = recipe, readings, labels
        self.preprocessor = preprocessor = readings.preprocessor
        self.images, self.sites = readings.images, np.array(sites)
        self.groups = np.array([f"{y} {s}" for y, s in zip(labels, strata, strict=True)])
        self.frozen = recipe.network.frozen
        self._draws_evenly = recipe.training.balance == "batches" or any(strata)
        weights = None if recipe.network.precomputed else work / SHARED_ENCODER
        self.shared_weights = [weights] if self.frozen and weights else []
        if self.frozen:
            if weights and not weights.exists():
                with seeded(recipe.seed):
                    save_weights(new_encoder(recipe.network, preprocessor.image_shape), weights)
            encode = partial(
                encode_cohort, weights, preprocessor, self.images, pool=pool, progress=progress
            )
            self._feature_files = encode()
            self._copies = [self._feature_files]
            if weights and recipe.head.penalty and recipe.head.augmented_copy:
                self._copies.append(encode(augment=recipe.training.augment))

    def steps(self, fold: Fold) -> int:
        """Return how many steps one network of this fold takes."""
        if self.recipe.head.penalty:
            return 1
        return (
            len(self._batches(partial(self._draw, ""), fold.fit, 0)) * self.recipe.training.epochs
        )

    def train(
        self,
        view: str,
        number: int,
        fold: Fold,
        patients: Sequence[int],
        *,
        folder: Path,
        checkpoint: Path,
        seed: int,
        on_step: Callable[[int], None],
        on_moments: Callable[[np.ndarray], None],
    ) -> tuple[list[float], list[dict[str, float]]]:
        """Train a network and save it in `folder`. Return its scores of `patients`, and its losses.

        `on_moments` is given `feature_moments` each of those patients in turn.
        """
        recipe, shape = self.recipe, self.preprocessor.image_shape
        encoder_name, head_name = weight_names(view, number, frozen=self.frozen)
        encoder, history = None, list[dict[str, float]]()
        if recipe.head.penalty:
            with seeded(seed):
                head = new_head(recipe, self._features(view, fold.fit[0]).shape[1])
            means = np.array([head.summary(self._with_copies(view, one)) for one in fold.fit])
            head.solve(means, self.labels[fold.fit], self._shares(fold.fit), self.sites[fold.fit])
        else:
            encoder, head, history = self._descend(view, fold, checkpoint, seed, on_step)
        if encoder:
            save_weights(encoder, folder / encoder_name)
            # Converting a network for OpenVINO would not pay for a single pass.
            saved = SavedEncoder(weights=folder / encoder_name, checksum="", image_shape=shape)
            run = open_runtime(saved, torch_runtime())
        if isinstance(head, BagHead):
            head.fit_scale(self._placed(view, patient) for patient in fold.held_out)
            save_weights(head, folder / head_name)
            scores = []
            for patient in patients:
                scores.append(head.bag_score(*self._placed(view, patient)))
                on_moments(feature_moments(self._features(view, patient)))
            return scores, history
        logits, weights, uncorrected = {}, {}, head.saved()
        for patient in patients:
            bags = []
            if not self.frozen or recipe.head.pooling == "weighted":
                bags = self._bags(view, patient)
            parts = (
                [self._features(view, patient)] if self.frozen else [run(b.images) for b in bags]
            )
            features = np.concatenate(parts)
            logits[patient], weights[patient] = uncorrected.image_logits(features), weights_of(bags)
            on_moments(feature_moments(features))
        held_out = [logits[patient] for patient in fold.held_out.tolist()]
        head.fit_bag_size_correction(held_out, np.random.default_rng(seed))
        save_weights(head, folder / head_name)
        corrected = head.saved()
        return [corrected.view_score(logits[one], weights[one]) for one in patients], history

    def frozen_moments(self, patient: int) -> dict[str, np.ndarray]:
        """Return a patient's moments through the frozen encoder, to which every patient is new."""
        views = self._feature_files[patient]
        return {view: feature_moments(self._features(view, patient)) for view in views}

    def _descend(
        self, view: str, fold: Fold, checkpoint: Path, seed: int, on_step: Callable[[int], None]
    ) -> tuple[Encoder | None, Head, list[dict[str, float]]]:
        """Train a head, and its encoder unless that is frozen, by gradient descent."""
        recipe, shape = self.recipe, self.preprocessor.image_shape
        encoder = None
        module: nn.Module
        with seeded(seed):
            if self.frozen:
                rng = np.random.default_rng(seed)
                some = fold.fit[:: math.ceil(len(fold.fit) / STANDARDISING_PATIENTS)]
                sample = np.concatenate([self._draw(view, patient, 8, rng) for patient in some])
                module = head = new_head(recipe, sample.shape[1])
                head.standardise(sample)
                if isinstance(head, BagHead):
                    counts = np.array([len(self._features(view, one)) for one in fold.fit])
                    head.limit_size(counts, self.labels[fold.fit])
            else:
                encoder = new_encoder(recipe.network, shape)
                head = Head(recipe.head, encoder.width(shape))
                module = _Tuned(encoder, head, recipe.training.augment)

        shares = self.readings.weights(fold.fit)
        prevalence = (
            0.5 if self._draws_evenly else np.average(self.labels[fold.fit], weights=shares)
        )

        def balanced_loss(outputs: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
            weights = torch.where(labels > 0, 0.5 / prevalence, 0.5 / (1 - prevalence))
            return (weights[:, None] * head.losses(outputs, labels)).mean()

        def batches(patients: np.ndarray) -> BagBatches:
            draw: Draw = partial(self._draw, view)
            if isinstance(head, BagHead):
                draw = size_matched(
                    partial(self._placed, view), patients, self.labels, int(head.size)
                )
            return self._batches(draw, patients, seed)

        history = fit(
            module,
            batches(fold.fit),
            balanced_loss,
            recipe.training,
            held_out=batches(fold.held_out),
            seed=seed,
            checkpoint=checkpoint,
            device=torch.device("cpu") if self.frozen else best_device(),
            on_step=on_step,
        )
        return encoder, head, history

    def _batches(self, draw: Draw, patients: np.ndarray, seed: int) -> BagBatches:
        return BagBatches(
            draw,
            patients,
            self.labels,
            self.recipe.training,
            seed=seed,
            shares=self._shares(patients),
        )

    def _shares(self, patients: np.ndarray) -> np.ndarray:
        # A patient with several readings counts as much as a patient with one.
        weights = self.readings.weights(patients)
        _, group = np.unique(
            self.groups[patients] if self._draws_evenly else 0 * patients, return_inverse=True
        )
        sizes = np.bincount(group, weights)
        return weights.sum() / len(sizes) / sizes[group] * weights

    def _draw(self, view: str, patient: int, count: int, rng: np.random.Generator) -> np.ndarray:
        if self.frozen:
            features = self._features(view, patient)
            return features[np.resize(rng.permutation(len(features)), count)]
        cases = self.images[patient]
        return self.preprocessor.draw(cases[int(rng.integers(len(cases)))].open(), view, count, rng)

    def _bags(self, view: str, patient: int) -> list[Bag]:
        return [self.preprocessor.bags(case.open())[view] for case in self.images[patient]]

    def _placed(self, view: str, patient: int) -> tuple[np.ndarray, np.ndarray]:
        return self._features(view, patient), places_of(self._bags(view, patient))

    def _with_copies(self, view: str, patient: int) -> np.ndarray:
        parts = [_mapped(files[patient][view]) for files in self._copies]
        return np.concatenate(parts) if parts[1:] else parts[0]  # One stays on disk.

    def _features(self, view: str, patient: int) -> np.ndarray:
        return _mapped(self._feature_files[patient][view])


class _Tuned(nn.Module):
    """An encoder and a head trained together on bags (bags, images, height, width, channels)."""

    def __init__(self, encoder: Encoder, head: Head, augment: AugmentConfig) -> None:
        super().__init__()
        self.encoder = encoder.to(memory_format=torch.channels_last)
        self.head, self.augment = head, augment

    def forward(self, bags: torch.Tensor) -> torch.Tensor:
        images = bags.flatten(0, 1)
        if self.training:
            images = augmented(images, self.augment)
        return self.head(self.encoder(images).unflatten(0, bags.shape[:2]))


@lru_cache(maxsize=128)  # Each map holds a file open.
def _mapped(file: Path) -> np.ndarray:
    return np.asarray(np.load(file, mmap_mode="r"))
