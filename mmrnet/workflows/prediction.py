"""Asking a model about the cases under a path, and saving its results with their pictures."""

import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import TypeAlias

import pandas as pd

from mmrnet.codes import Reason
from mmrnet.errors import ImageError
from mmrnet.hardware import RuntimeName
from mmrnet.inference.given import FactTable, Given, one_patients
from mmrnet.inference.predictor import Predictor
from mmrnet.model.cases import Case
from mmrnet.model.result import Result
from mmrnet.tables import TableSource
from mmrnet.tables.cohorts.rows import MARK_COLUMNS

Facts: TypeAlias = Mapping[str, object] | TableSource | FactTable | None
Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]


class Model(Predictor):
    """Use `load_model` to get one. The networks are loaded when they are first needed."""

    def predict(
        self,
        path: Paths,
        *,
        subtype: Given = "",
        facts: Facts = None,
        out: Path | None = None,
        **options: str | None,
    ) -> list[Result]:
        """Return one result for each case under `path`, or under each of a list of paths in turn.

        A case that cannot be read is a result too, with the status `refused` and the reason.

        Parameters
        ----------
        path
            For CT: a folder or zip of DICOM files, or a NIfTI, NRRD or MHA file.
        subtype
            For a model with cut-offs for each subtype: that of all the cases, or a mapping to it
            from patient id, accession number, or the name of the case's folder or file.
        facts
            For a model with clinical facts: a table of them, whose ids are matched in
            the same way, or one patient's, as in `{"cea": 4.2}`. Where neither gives age or sex,
            the DICOM headers do.
        out
            A folder in which to save each result, with pictures of what was scored.
        **options
            Choices for the modality. For CT, `series` overrides the choice of series, and
            `mask`, `point` and `segment` say where the tumour is.
        """
        return list(self.predict_each(path, subtype=subtype, facts=facts, out=out, **options))

    def predict_each(
        self,
        path: Paths,
        *,
        subtype: Given = "",
        facts: Facts = None,
        out: Path | None = None,
        **options: str | None,
    ) -> Iterator[Result]:
        """Yield the results of `predict`, each as soon as it is known."""
        if unknown := {name for name in options if options[name]} - self.finder.options:
            raise TypeError(f"a {self.recipe.modality} model takes no option {sorted(unknown)}")
        given: Mapping[str, Given]
        if isinstance(facts, str | os.PathLike | pd.DataFrame):
            facts = FactTable(facts, self.manifest.clinical)
        if isinstance(facts, FactTable):
            given, is_for_one = facts.columns, False
        else:
            given, is_for_one = one_patients(self.manifest.clinical, facts or {}), bool(facts)
        chosen = {name: str(value) for name, value in options.items() if value}
        if isinstance(path, pd.DataFrame):
            raise TypeError("give the table's column of paths, as in cohort['path']")
        paths = [path] if isinstance(path, str | os.PathLike) else list(path)
        if len(paths) > 1 and (is_for_one or chosen.keys() & MARK_COLUMNS):
            raise ValueError("a mask, a point or one patient's facts belong to a single path")
        for one in paths:
            yield from self._predict_path(one, chosen, subtype, given, out, is_for_one=is_for_one)

    def _predict_path(
        self,
        path: str | os.PathLike[str],
        options: Mapping[str, str],
        subtype: Given,
        facts: Mapping[str, Given],
        out: Path | None,
        *,
        is_for_one: bool,
    ) -> Iterator[Result]:
        try:
            cases = self.finder.find(Path(path), options)
            if is_for_one and len(cases) > 1:
                raise ImageError(
                    f"{path} holds {len(cases)} cases, and the facts given belong to one. Give "
                    "its path, or a table of facts.",
                    Reason.AMBIGUOUS,
                )
        except ImageError as error:
            refusal = self.refusal(str(path), error.reason)
            if out:
                refusal.save(Path(out))
            yield refusal
            return
        for case in cases:
            yield self.predict_case(case, subtype=subtype, facts=facts, out=out)

    def predict_case(
        self,
        case: Case,
        *,
        subtype: Given = "",
        facts: Mapping[str, Given] | None = None,
        out: Path | None = None,
    ) -> Result:
        """Return the result of a case that the modality has found."""
        try:
            preprocessed = self.preprocessor.preprocess(case)
        except ImageError as error:
            refusal = self.refusal(str(case.path), error.reason, case.identifiers)
            if out:
                refusal.save(Path(out))
            return refusal
        result, scores = self.predict_preprocessed(case, preprocessed, subtype=subtype, facts=facts)
        if not out:
            return result
        stem = result.save(Path(out)).with_suffix("")
        if result.status != "refused":
            evidence = self.evidence(scores, result)
            self.modality.write_heatmaps(self.preprocessor, case, preprocessed, evidence, stem)
            if "series" in result.identifiers:
                from mmrnet.pacs.results.key_images import key_images
                from mmrnet.pacs.results.writing import write_results

                picture = key_images(self.preprocessor, preprocessed, evidence)
                write_results(
                    result,
                    case.content,
                    stem.parent,
                    positive=evidence.positive,
                    picture=picture,
                    preprocessed=preprocessed,
                )
        return result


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
    return Model.load(folder, runtime=runtime)
