"""Deciding, on held-out patients, which faster number formats a model may run in."""

import logging
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np

from mmrnet.errors import RunError
from mmrnet.gpus import best_device
from mmrnet.hardware import RuntimeName
from mmrnet.inference.runtime import faster_runtimes
from mmrnet.inference.scorer import Scorer
from mmrnet.model.folder import Manifest, PrecisionCheck, int8_name, weight_names
from mmrnet.model.modality import Preprocessor
from mmrnet.model.recipe import Recipe, parse_recipe
from mmrnet.progress import Progress
from mmrnet.storage import atomic_write, checksum
from mmrnet.training.cache import CachedCase

log = logging.getLogger(__name__)

MAX_PROBABILITY_SHIFT = 0.02
MAX_LOGIT_SHIFT = 0.1
MAX_PATIENTS = 40
SAMPLE_IMAGES = 96
# The shares of the arithmetic to try leaving in float32. With more, 8 bits would gain too little.
FLOAT32_SHARES = (0, 0.08, 0.25)
# A network this small takes less time than reading its images.
MIN_ENCODER_BYTES = 8_000_000


@dataclass(frozen=True)
class Reference:
    """A held-out patient's view scores in float32, from one fold's networks or else from all."""

    cases: Sequence[CachedCase]
    views: Mapping[str, float]
    fold: int | None = None


def with_precisions(
    manifest: Manifest,
    files: Mapping[str, Path],
    preprocessor: Preprocessor,
    held_out: Sequence[Reference],
    sample: Sequence[CachedCase],
    *,
    work: Path,
    progress: Progress,
) -> tuple[Manifest, dict[str, Path]]:
    """Check each faster runtime of this machine, and return the manifest and files that result.

    The 8-bit form is fitted on images of `sample`, in `work`, and is kept only if it passes.
    """
    recipe = parse_recipe(manifest.recipe)
    encoders = defaultdict(list)
    for view in preprocessor.views:
        for fold in range(recipe.split.folds):
            encoders[weight_names(view, fold, frozen=recipe.network.frozen)[0]].append(view)
    files = {name: file for name, file in files.items() if name not in map(int8_name, encoders)}
    is_large = not recipe.network.precomputed and all(
        files[name].stat().st_size >= MIN_ENCODER_BYTES for name in encoders
    )
    rng = np.random.default_rng(recipe.seed)
    needed = {*manifest.variants[0].views} if manifest.variants else set()
    held_out = [one for one in held_out if one.views.keys() >= needed]
    patients = [held_out[index] for index in rng.permutation(len(held_out))[:MAX_PATIENTS]]
    checksums = dict(manifest.checksums)
    checks: dict[RuntimeName, PrecisionCheck] = {}

    def attempts(runtime: RuntimeName) -> Iterator[tuple[float, dict[str, Path]]]:
        """Yield each form to try, fastest first: its share left in float32, and its own files."""
        if runtime != "openvino-int8":
            yield 0, {}
            return
        quantised: dict[str, _Int8] = {}
        for name, views in encoders.items():
            progress("Fitting 8-bit weights", len(quantised), len(encoders))
            # No variant uses a view that no case has, so any images will do for its encoder.
            cases = [one for one in sample if _present(views, one)] or sample
            draws = []
            for index in np.resize(rng.permutation(len(cases)), SAMPLE_IMAGES).tolist():
                case = cases[index]
                shown = _present(views, case) or _present(preprocessor.views, case)
                draws.append(preprocessor.draw(case.open(), rng.choice(shown), 1, rng))
            quantised[int8_name(name)] = _Int8(files[name], np.concatenate(draws))
        progress("Fitting 8-bit weights", len(quantised), len(encoders))
        for share in FLOAT32_SHARES:
            yield share, {name: form.save(share, work / name) for name, form in quantised.items()}

    for runtime in faster_runtimes() if is_large and recipe.precision == "auto" else ():
        log.info("Checking the accuracy of %s. Set precision=float32 to skip this.", runtime)
        for share, own in attempts(runtime):
            checksums |= {name: checksum(file) for name, file in own.items()}
            shape = preprocessor.image_shape
            networks = Scorer(files | own, checksums, recipe, shape, runtime, [runtime])
            try:
                check = _check(
                    runtime, networks, manifest, recipe, preprocessor, patients, progress
                )
            except RunError as error:
                log.warning("%s It will not run as %s.", error, runtime)
                break
            checks[runtime] = check.model_copy(update={"float32_share": share})
            if check.passed:
                files |= own
                break
        if runtime in checks:
            outcome = "" if checks[runtime].passed else " The model will not use this runtime."
            log.info("%s: %s.%s", runtime, checks[runtime], outcome)
    checksums = {name: checksums[name] for name in files}
    return manifest.model_copy(update={"precisions": checks, "checksums": checksums}), files


def _present(views: Sequence[str], case: CachedCase) -> list[str]:
    return [view for view in views if view not in case.details.absent]


class _Int8:
    """An encoder's quantised weights, of which any share can be left in float32."""

    def __init__(self, weights: Path, images: np.ndarray) -> None:
        from mmrnet.inference.quantisation import quantise, rank_layers
        from mmrnet.model.encoder import load_encoder

        self._arrays = quantise(load_encoder(weights).to(best_device()), images)
        self._ranking = cache(lambda: rank_layers(load_encoder(weights), self._arrays, images))

    def save(self, float32_share: float, target: Path) -> Path:
        from safetensors.torch import save_file

        from mmrnet.inference.quantisation import without_sensitive_layers

        ranking = self._ranking() if float32_share else {}
        with atomic_write(target) as draft:
            save_file(without_sensitive_layers(self._arrays, ranking, float32_share), draft)
        return target


def _check(
    runtime: RuntimeName,
    networks: Scorer,
    manifest: Manifest,
    recipe: Recipe,
    preprocessor: Preprocessor,
    patients: Sequence[Reference],
    progress: Progress,
) -> PrecisionCheck:
    decision = manifest.decision
    views = manifest.variants[0].views if manifest.variants else preprocessor.views
    exact = np.array([[one.views[view] for view in views] for one in patients])
    expected, spread = decision.probability(exact), _logits(exact).std(axis=0).clip(min=1e-12)
    scores = []
    for patient in patients:
        bags = [preprocessor.bags(case.open()) for case in patient.cases]
        faster = {**patient.views, **networks.score(bags, patient.fold).views}
        scores.append(np.nan_to_num([faster[view] for view in views]))
        progress(f"Checking {runtime}", len(scores), len(patients))
        found = decision.probability(np.array(scores))
        shift = float(np.abs(found - expected[: len(scores)]).max())
        moved = (_logits(np.array(scores)) - _logits(exact[: len(scores)])) / spread
        squares = float(np.square(moved).sum(axis=0).max())
        if shift > MAX_PROBABILITY_SHIFT or squares / len(patients) >= MAX_LOGIT_SHIFT**2:
            break  # It has failed, whatever the remaining patients give.
    logit_shift = math.sqrt(squares / len(scores))
    cuts = decision.cut_offs(recipe.decision)
    sides = [np.digitize(probabilities, cuts) for probabilities in (found, expected[: len(scores)])]
    return PrecisionCheck(
        passed=shift <= MAX_PROBABILITY_SHIFT and logit_shift < MAX_LOGIT_SHIFT,
        patients=len(scores),
        probability_shift=shift,
        logit_shift=logit_shift,
        calls_changed=int((sides[0] != sides[1]).sum()),
    )


def _logits(scores: np.ndarray) -> np.ndarray:
    inside = scores.clip(1e-12, 1 - 1e-12)
    return np.log(inside / (1 - inside))
