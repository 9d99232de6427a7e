"""A trained model, loaded once and asked about many cases."""

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from mmrnet.errors import ImageError, ModelError
from mmrnet.hardware import RuntimeName, limit_threads
from mmrnet.inference.scorer import Scorer, Scores
from mmrnet.model.folder import MANIFEST, Manifest, read_manifest
from mmrnet.model.modality import Case, Evidence, Preprocessed, modality_named
from mmrnet.model.recipe import parse_recipe
from mmrnet.model.result import Result
from mmrnet.notices import NO_SIGNAL_WARNING, PHANTOM_WARNING
from mmrnet.tables import level_key

__all__ = ["Model", "load_model"]

Subtype = str | Mapping[str, str]


class Model:
    """Use `load_model` to get one. The networks are loaded when they are first needed."""

    def __init__(self, folder: Path, model_id: str, manifest: Manifest, runtime: RuntimeName):
        self.folder, self.id, self.manifest = folder, model_id, manifest
        self.recipe = parse_recipe(manifest.recipe)
        self.modality = modality_named(self.recipe.modality)(self.recipe, folder)
        if manifest.preprocessing_version != self.modality.preprocessing_version:
            raise ModelError(
                f"The model in {folder} was trained with preprocessing version "
                f"{manifest.preprocessing_version}, which this mmrnet does not have. Install "
                f"mmrnet {manifest.mmrnet_version} or later."
            )
        self.runtime = runtime
        self.files = {name: folder / name for name in manifest.checksums}
        approved = [name for name, check in manifest.precisions.items() if check.passed]
        self._networks = Scorer(
            self.files,
            manifest.checksums,
            self.recipe,
            self.modality.image_shape,
            runtime,
            approved,
        )

    def __reduce__(self) -> tuple:
        """Have another process open the folder for itself."""
        return _reopened, (self.folder.absolute(), self.runtime, self.id)

    @property
    def warnings(self) -> tuple[str, ...]:
        """What every output of this model must say."""
        applies = {
            PHANTOM_WARNING: self.manifest.phantom,
            NO_SIGNAL_WARNING: not self.manifest.decision.calibration.informative,
        }
        return tuple(warning for warning in applies if applies[warning])

    def start(self) -> RuntimeName:
        """Load the networks now, and not with the first case. Return the runtime that runs them."""
        return self._networks.start(self.modality.views)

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
            refusal = self.refusal(str(case.path), str(error), case.identifiers)
            if out:
                refusal.save(Path(out))
            return refusal
        result, scores = self.predict_prepared(case, prepared, subtype=subtype)
        if out:
            stem = result.save(Path(out)).with_suffix("")
            if result.status != "refused":
                self.modality.explain(case, prepared, result, self._evidence(scores, result), stem)
        return result

    def predict_prepared(
        self, case: Case, prepared: Preprocessed, *, subtype: Subtype = ""
    ) -> tuple[Result, Scores]:
        """Return the result of a case that the modality has prepared, and the scores behind it."""
        level = subtype if isinstance(subtype, str) else _looked_up(case, subtype)
        scores = self.score([prepared])
        result = self.result(str(case.path), [prepared], scores, level)
        return replace(result, identifiers={**case.identifiers, **prepared.identifiers}), scores

    def picture(self, prepared: Preprocessed, scores: Scores) -> np.ndarray | None:
        """Return a small RGB heatmap of a case, if the modality draws one."""
        return self.modality.picture(prepared, self._evidence(scores))

    def score(self, images: Sequence[Preprocessed]) -> Scores:
        """Run the networks on one patient's prepared images."""
        return self._networks.score([self.modality.bags(prepared) for prepared in images])

    def result(
        self, path: str, images: Sequence[Preprocessed], scored: Scores, subtype: str = ""
    ) -> Result:
        """Turn a patient's scores into the answer."""
        views = {view: scored.views[view] for view in self.modality.views}
        if not all(map(math.isfinite, views.values())):
            return self.refusal(path, f"The networks gave no finite score for {path}.")
        result = self.manifest.decision.result(
            views,
            self.manifest.classes,
            self.recipe.decision,
            subtype,
            path=path,
            warnings=(*self.warnings, *dict.fromkeys(w for p in images for w in p.warnings)),
            source=" + ".join(prepared.source for prepared in images),
            target=self.manifest.classes.target,
            model=self.id,
        )
        measures, tolerances = [one.measures for one in images], self.modality.tolerances
        unlike = self.manifest.gate.objection(measures, scored.look, tolerances)
        objections = [self.modality.objection(one, self.manifest.acquisition) for one in images]
        reasons = dict.fromkeys(filter(None, [*objections, self.recipe.gate and unlike]))
        if reasons:
            reason = " ".join(map(str, reasons))
            return replace(result, status="out-of-domain", call="indeterminate", reason=reason)
        return result

    def refusal(
        self, path: str, reason: str, identifiers: Mapping[str, str] | None = None
    ) -> Result:
        """Return the answer for a case that could not be scored."""
        return Result(
            path=path,
            status="refused",
            rule=self.recipe.decision.rule,
            reason=reason,
            warnings=self.warnings,
            identifiers=dict(identifiers or {}),
            target=self.manifest.classes.target,
            model=self.id,
        )

    def _evidence(self, scores: Scores, result: Result | None = None) -> Evidence:
        declined = ["Out of domain: no finding."] if result and result.status != "ok" else []
        target = self.manifest.classes.target
        return Evidence(
            scores=scores.images,
            maps=self._networks.maps,
            positive=self.manifest.classes.positive,
            notice=" ".join(
                [f"{target} status." * bool(target), "For research use.", *declined, *self.warnings]
            ).strip(),
        )


def _reopened(folder: Path, runtime: RuntimeName, model_id: str) -> Model:
    model = load_model(folder, runtime=runtime)
    if model.id != model_id:
        raise ModelError(f"The model in {folder} was changed while in use. Start again.")
    return model


def _looked_up(case: Case, subtypes: Mapping[str, str]) -> str:
    """Return a case's subtype, or "" if it has none or its names disagree."""
    found = {level_key(subtypes[name]) for name in case.names if name in subtypes}
    return found.pop() if len(found) == 1 else ""


def load_model(
    folder: str | os.PathLike[str] | None = None, *, runtime: RuntimeName = "auto"
) -> Model:
    """Open a model folder, or the run folder around it. The default is `$MMRNET_MODEL`.

    `runtime="auto"` takes the fastest number format that this machine has and that the model passed
    its check in. `torch` is the float32 reference on the CPU. The manual lists the others.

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
    limit_threads()
    path = Path(folder)
    if (path / "model" / MANIFEST).is_file():
        path /= "model"
    return Model(path, *read_manifest(path), runtime)
