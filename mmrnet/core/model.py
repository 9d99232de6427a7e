"""A trained model, loaded once and asked about many cases."""

import math
import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from mmrnet.core.modality import Case, Prepared, modality_named, weights_of
from mmrnet.core.model_folder import MANIFEST, Manifest, read_manifest, weight_names
from mmrnet.core.recipe import parse_recipe
from mmrnet.core.result import Result
from mmrnet.core.runtime import Runtime, SavedEncoder, open_runtime
from mmrnet.errors import ImageError, ModelError
from mmrnet.hardware import RuntimeName
from mmrnet.stats import Band
from mmrnet.tables import level_key

if TYPE_CHECKING:
    from mmrnet.core.head import Head

__all__ = ["Model", "load_model"]

Subtype = str | Mapping[str, str]

PHANTOM_WARNING = "This model was trained on phantoms. Its output says nothing about a patient."
NO_SIGNAL_WARNING = (
    "This model did no better than chance on its held-out patients, so it makes no call."
)


class Scores(NamedTuple):
    """For each view: its score, and that of each of its images, all from 0 to 1."""

    views: dict[str, float]
    images: dict[str, np.ndarray]


class Model:
    """Use `load_model` to get one. The networks are loaded when they are first needed."""

    def __init__(self, folder: Path, model_id: str, manifest: Manifest, runtime: RuntimeName):
        self.folder, self.id, self.manifest = folder, model_id, manifest
        self.recipe = parse_recipe(manifest.recipe)
        self.modality = modality_named(self.recipe.modality)(self.recipe, folder)
        self.runtime = runtime
        self._runtimes: dict[str, Runtime] = {}
        self._heads: dict[str, Head] = {}
        self._scoring = threading.Lock()

    @property
    def warnings(self) -> tuple[str, ...]:
        """What every output of this model must say."""
        applies = {
            PHANTOM_WARNING: self.manifest.phantom,
            NO_SIGNAL_WARNING: not self.manifest.decision.calibration.informative,
        }
        return tuple(warning for warning in applies if applies[warning])

    def predict(
        self,
        path: str | os.PathLike[str],
        *,
        subtype: Subtype = "",
        out: Path | None = None,
        **options: str | None,
    ) -> list[Result]:
        """Return one result for each case under `path`.

        A case that cannot be read is a result too, with the status `refused` and the reason.

        Parameters
        ----------
        path
            For CT: a folder or zip of DICOM files, or a NIfTI, NRRD or MHA file.
        subtype
            For a model with cut-offs for each subtype: that of all the cases, or a mapping to it
            from patient id, accession number, or the name of the case's folder or file.
        out
            A folder in which to save each result, with pictures of what was scored.
        **options
            Choices for the modality. For CT, `series` overrides the choice of series.
        """
        return list(self.predict_each(path, subtype=subtype, out=out, **options))

    def predict_each(
        self,
        path: str | os.PathLike[str],
        *,
        subtype: Subtype = "",
        out: Path | None = None,
        **options: str | None,
    ) -> Iterator[Result]:
        """Yield the results of `predict`, each as soon as it is known."""
        if unknown := {name for name in options if options[name]} - self.modality.options:
            raise TypeError(f"a {self.recipe.modality} model takes no option {sorted(unknown)}")
        try:
            cases = self.modality.find(Path(path), {k: str(v) for k, v in options.items() if v})
        except ImageError as error:
            refusal = self.refusal(str(path), str(error))
            if out:
                refusal.save(Path(out))
            yield refusal
            return
        for case in cases:
            yield self.predict_case(case, subtype=subtype, out=out)

    def predict_case(self, case: Case, *, subtype: Subtype = "", out: Path | None = None) -> Result:
        """Return the result of a case that the modality has found."""
        try:
            prepared = self.modality.prepare(case)
        except ImageError as error:
            result = self.refusal(str(case.path), str(error))
        else:
            level = subtype if isinstance(subtype, str) else _looked_up(case, subtype)
            scores = self.score([prepared])
            result = self.result(str(case.path), [prepared], scores.views, level)
        result = replace(result, identifiers=dict(case.identifiers))
        if out:
            stem = result.save(Path(out)).with_suffix("")
            if result.status == "ok":
                marked = replace(prepared, phantom=prepared.phantom or self.manifest.phantom)
                self.modality.explain(case, marked, scores.images, stem)
        return result

    def score(self, images: Sequence[Prepared]) -> Scores:
        """Score one patient's prepared images, as the mean over each view's folds."""
        bags = [self.modality.bags(prepared) for prepared in images]
        scores = Scores({}, {})
        with self._scoring:
            for view in self.modality.views:
                own = [bag[view] for bag in bags]
                features: dict[str, np.ndarray] = {}
                folds = []
                for fold in range(self.recipe.split.folds):
                    encoder, name = weight_names(view, fold, frozen=self.recipe.network.frozen)
                    if encoder not in features:
                        run = self._runtime(encoder)
                        features[encoder] = np.concatenate([run(bag.images) for bag in own])
                    marks = self._head(name).marks(features[encoder])
                    pooled = self._head(name).view_score(marks, weights_of(own))
                    folds.append([pooled, *(1 + np.tanh(marks[:, 0] / 2)) / 2])
                means = np.mean(folds, axis=0)
                scores.views[view], scores.images[view] = float(means[0]), means[1:]
        return scores

    def result(
        self, path: str, images: Sequence[Prepared], views: Mapping[str, float], subtype: str = ""
    ) -> Result:
        """Turn a patient's view scores into the answer."""
        scores = np.array([[views[view] for view in self.modality.views]])
        if not np.isfinite(scores).all():
            return self.refusal(path, f"The networks gave no finite score for {path}.")
        decision, classes = self.manifest.decision, self.manifest.classes
        probability = float(decision.probability(scores)[0])
        variance = float(decision.fusion.variance_at(scores)[0])
        rule, by = self.recipe.decision.rule, self.recipe.decision.by
        band = decision.bands.get(level_key(subtype)) if by else decision.band
        applied = (
            band if rule == "double" else Band(low=decision.threshold, high=decision.threshold)
        )
        call, reason = "indeterminate", None
        if applied is None:
            known = ", ".join(decision.bands) or "none"
            given = f"{subtype!r} has no cut-offs" if subtype else "is not given (--subtype)"
            reason = f"The {by} {given}. This model has cut-offs for: {known}."
        elif applied.low <= probability < applied.high:
            reason = "The probability lies in the uncertain band."
        elif decision.calibration.informative:
            call = classes.positive if probability >= applied.high else classes.negative
        return Result(
            path=path,
            status="ok",
            probability=probability,
            call=call,
            reason=reason,
            rule=rule,
            threshold=decision.threshold,
            band_low=band.low if band else None,
            band_high=band.high if band else None,
            views=dict(views),
            variance=None if math.isnan(variance) else variance,
            warnings=(*self.warnings, *dict.fromkeys(w for p in images for w in p.warnings)),
            source=" + ".join(prepared.source for prepared in images),
            model=self.id,
        )

    def refusal(self, path: str, reason: str) -> Result:
        """Return the answer for a case that could not be scored."""
        return Result(
            path=path,
            status="refused",
            rule=self.recipe.decision.rule,
            reason=reason,
            warnings=self.warnings,
            model=self.id,
        )

    def _runtime(self, name: str) -> Runtime:
        if name not in self._runtimes:
            encoder = SavedEncoder(
                weights=self.folder / name,
                checksum=self.manifest.checksums[name],
                image_shape=self.modality.image_shape,
            )
            self._runtimes[name] = open_runtime(encoder, self.runtime)
        return self._runtimes[name]

    def _head(self, name: str) -> "Head":
        from mmrnet.core.head import load_head

        if name not in self._heads:
            self._heads[name] = load_head(self.recipe.head, self.folder / name)
        return self._heads[name]


def _looked_up(case: Case, subtypes: Mapping[str, str]) -> str:
    """Return a case's subtype, or "" if it has none or its names disagree."""
    name = case.path.name
    names = [
        *case.identifiers.values(),
        name,
        name.partition(".")[0] if case.path.is_file() else name,
    ]
    found = {level_key(subtypes[name]) for name in names if name in subtypes}
    return found.pop() if len(found) == 1 else ""


def load_model(
    folder: str | os.PathLike[str] | None = None, *, runtime: RuntimeName = "auto"
) -> Model:
    """Open a model folder, or the run folder around it. The default is `$MMRNET_MODEL`.

    `runtime` is `auto` (half precision on CUDA; OpenVINO on an x86 CPU, in bfloat16 where the
    processor has it; otherwise torch), `cuda`, `openvino`, `openvino-float32`, or `torch`, the
    float32 reference on the CPU.

    Raises
    ------
    ModelError
        If there is no model, or any of its files is damaged.
    """
    folder = folder or os.environ.get("MMRNET_MODEL")
    if not folder:
        raise ModelError(
            "No model: give --model DIR or set MMRNET_MODEL. None ships with mmrnet; "
            "'mmrnet train' makes one, and 'mmrnet demo' makes one from phantoms."
        )
    path = Path(folder)
    if (path / "model" / MANIFEST).is_file():
        path /= "model"
    return Model(path, *read_manifest(path), runtime)
