"""Deciding, on held-out patients, which faster number formats a model may run in."""

import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from mmrnet.core.cache import CachedCase
from mmrnet.core.ensemble import Ensemble
from mmrnet.core.modality import Modality, Progress
from mmrnet.core.model_folder import Manifest, PrecisionCheck, int8_name, weight_names
from mmrnet.core.recipe import Recipe, parse_recipe
from mmrnet.core.runtime import faster_runtimes
from mmrnet.errors import RunError
from mmrnet.hardware import RuntimeName
from mmrnet.storage import checksum, whole

__all__ = ["Reference", "with_precisions"]

log = logging.getLogger(__name__)

MAX_PROBABILITY_SHIFT = 0.02
MAX_LOGIT_SHIFT = 0.1
MAX_PATIENTS = 40
SAMPLE_IMAGES = 96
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
    modality: Modality,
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
    for view in modality.views:
        for fold in range(recipe.split.folds):
            encoders[weight_names(view, fold, frozen=recipe.network.frozen)[0]].append(view)
    files = {name: file for name, file in files.items() if name not in map(int8_name, encoders)}
    is_large = all(files[name].stat().st_size >= MIN_ENCODER_BYTES for name in encoders)
    rng = np.random.default_rng(recipe.seed)
    patients = [held_out[index] for index in rng.permutation(len(held_out))[:MAX_PATIENTS]]
    checksums = dict(manifest.checksums)
    checks: dict[RuntimeName, PrecisionCheck] = {}
    for runtime in faster_runtimes() if is_large and recipe.precision == "auto" else ():
        tried = dict(files)
        for done, name in enumerate(encoders if runtime == "openvino-int8" else ()):
            progress("Fitting 8-bit weights", done, len(encoders))
            draws = [
                modality.draw(sample[index].open(), rng.choice(encoders[name]), 1, rng)
                for index in np.resize(rng.permutation(len(sample)), SAMPLE_IMAGES).tolist()
            ]
            tried[int8_name(name)] = _save_int8(files[name], np.concatenate(draws), work)
            checksums[int8_name(name)] = checksum(tried[int8_name(name)])
            progress("Fitting 8-bit weights", done + 1, len(encoders))
        networks = Ensemble(tried, checksums, recipe, modality.image_shape, runtime, [runtime])
        try:
            checks[runtime] = _check(
                runtime, networks, manifest, recipe, modality, patients, progress
            )
        except RunError as error:
            log.warning("%s It will not run as %s.", error, runtime)
            continue
        log.info("%s: %s", runtime, checks[runtime])
        if checks[runtime].passed:
            files = tried
    checksums = {name: checksums[name] for name in files}
    return manifest.model_copy(update={"precisions": checks, "checksums": checksums}), files


def _save_int8(weights: Path, images: np.ndarray, work: Path) -> Path:
    from safetensors.torch import save_file

    from mmrnet.core.device import best_device
    from mmrnet.core.encoder import load_encoder
    from mmrnet.core.quantise import quantise

    target = work / int8_name(weights.name)
    with whole(target) as draft:
        save_file(quantise(load_encoder(weights).to(best_device()), images), draft)
    return target


def _check(
    runtime: RuntimeName,
    networks: Ensemble,
    manifest: Manifest,
    recipe: Recipe,
    modality: Modality,
    patients: Sequence[Reference],
    progress: Progress,
) -> PrecisionCheck:
    decision = manifest.decision
    exact = np.array([[one.views[view] for view in modality.views] for one in patients])
    expected, scores = decision.probability(exact), []
    for patient in patients:
        bags = [modality.bags(case.open()) for case in patient.cases]
        scores.append(list(networks.score(bags, patient.fold).views.values()))
        progress(f"Checking {runtime}", len(scores), len(patients))
        found = decision.probability(np.nan_to_num(scores))
        shift = float(np.abs(found - expected[: len(scores)]).max())
        if shift > MAX_PROBABILITY_SHIFT:
            break

    def logits(values: object) -> np.ndarray:
        inside = np.nan_to_num(np.array(values)).clip(1e-12, 1 - 1e-12)
        return np.log(inside / (1 - inside))

    moved = np.sqrt(np.mean((logits(scores) - logits(exact[: len(scores)])) ** 2, axis=0))
    logit_shift = float((moved / logits(exact).std(axis=0).clip(min=1e-12)).max())
    cuts = [decision.threshold]
    if recipe.decision.rule == "double":
        cuts = [decision.band.low, decision.band.high]
    sides = [np.digitize(probabilities, cuts) for probabilities in (found, expected[: len(scores)])]
    return PrecisionCheck(
        passed=shift <= MAX_PROBABILITY_SHIFT and logit_shift < MAX_LOGIT_SHIFT,
        patients=len(scores),
        probability_shift=shift,
        logit_shift=logit_shift,
        calls_changed=int((sides[0] != sides[1]).sum()),
    )
