"""A model that combines the probabilities of two models of different modalities."""

import os
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from pydantic import BaseModel

from mmrnet.codes import NO_SIGNAL_WARNING, PHANTOM_WARNING, Caution, Message, Reason
from mmrnet.errors import ImageError, ModelError, RunError
from mmrnet.hardware import RuntimeName
from mmrnet.model.decision import Decision
from mmrnet.model.folder import (
    FUSED,
    MANIFEST,
    content_hash,
    read_with_checksum,
    write_with_checksum,
)
from mmrnet.model.modality import modality_of
from mmrnet.model.recipe import DecisionConfig
from mmrnet.model.result import Result
from mmrnet.storage import atomic_write
from mmrnet.tables.cohorts.identifiers import id_key
from mmrnet.workflows.prediction import Model, load_model


class MultimodalManifest(BaseModel, frozen=True, extra="forbid"):
    """The id of each member, by its modality, and the decision on their probabilities."""

    members: dict[str, str]
    decision: Decision


class MultimodalModel:
    """Use `load_fused` to get one. Its classes bear the names of its first member's."""

    def __init__(
        self, members: Mapping[str, Model], decision: Decision, model_id: str = ""
    ) -> None:
        self.members, self.decision = members, decision
        self.manifest = MultimodalManifest(
            members={name: one.id for name, one in members.items()}, decision=decision
        )
        self.id = model_id or content_hash(self.manifest)
        self.classes = next(iter(members.values())).manifest.classes

    @property
    def warnings(self) -> tuple[Message, ...]:
        """What every output of this model must say."""
        applies = {
            PHANTOM_WARNING: any(one.manifest.phantom for one in self.members.values()),
            NO_SIGNAL_WARNING: not self.decision.calibration.informative,
        }
        return tuple(warning for warning in applies if applies[warning])

    def predict(self, *paths: str | os.PathLike[str], out: Path | None = None) -> Result:
        """Return the result of one patient, given a path to each kind of image that they have.

        With one kind, or if the other is refused or out of domain, the answer is that kind's own.
        """
        results: dict[str, Result] = {}
        for path in map(Path, paths):
            if not path.exists():
                raise ImageError(f"{path} does not exist.", Reason.NOT_FOUND)
            kind = modality_of([path])
            name = next((n for n, one in self.members.items() if one.modality is kind), None)
            found = self.members[name].predict(path, out=out) if name else []
            if not name or name in results or len(found) != 1:
                raise RunError(
                    f"{path} does not fit: a multimodal model takes one patient at a time, with at "
                    f"most one case of each of {' and '.join(self.members)}."
                )
            results[name] = found[0]
        ids = {id_key(one.identifiers.get("patient_id", "")) for one in results.values()} - {""}
        if len(ids) > 1:
            raise ImageError(
                "The images have different patient ids. Give the images of one patient.",
                Reason.AMBIGUOUS,
            )
        result = self.combined([results[name] for name in self.members if name in results])
        if out:
            result.save(Path(out))
        return result

    def combined(self, results: Sequence[Result]) -> Result:
        """Join the members' results, given in the members' order."""
        usable = [result for result in results if result.status == "ok"]
        if len(usable) < len(self.members):
            own = (usable or results)[0]
            others = [
                Message(Caution.MODALITY_UNUSED, f"Not used: {result.reason}")
                for result in results
                if result is not own
            ]
            theirs = next(
                one.manifest.classes for one in self.members.values() if one.id == own.model
            )
            calls = {theirs.negative: self.classes.negative, theirs.positive: self.classes.positive}
            return replace(
                own, call=calls.get(own.call, own.call), warnings=(*own.warnings, *others)
            )
        views = {
            name: one.probability or 0.0 for name, one in zip(self.members, usable, strict=True)
        }
        # The combination may show a signal that one member alone does not.
        warnings = (
            Message(Caution(code), text)
            for result in usable
            for code, text in zip(result.warning_codes, result.warnings, strict=True)
            if code != Caution.NO_SIGNAL
        )
        return self.decision.result(
            views,
            self.classes,
            DecisionConfig(),
            path=" + ".join(result.path for result in usable),
            warnings=tuple(dict.fromkeys([*self.warnings, *warnings])),
            source=" + ".join(str(result.source) for result in usable),
            identifiers=usable[0].identifiers,
            model=self.id,
        )

    def write(self, folder: Path) -> None:
        """Make a folder that holds the manifest and a copy of each member."""
        with atomic_write(folder) as draft:
            for name, member in self.members.items():
                (draft / name).mkdir(parents=True)
                for file in (member.folder / MANIFEST, *member.files.values()):
                    shutil.copyfile(file, draft / name / file.name)  # Its id must stay the same.
            write_with_checksum(self.manifest, draft / FUSED)
            shutil.rmtree(folder, ignore_errors=True)


def load_fused(folder: str | os.PathLike[str], *, runtime: RuntimeName = "auto") -> MultimodalModel:
    """Open the folder of a model that `fuse` made, or the run folder around it."""
    path = Path(folder)
    path = path / "model" if (path / "model" / FUSED).is_file() else path
    model_id, manifest = read_with_checksum(path / FUSED, MultimodalManifest)
    # The members do not know the cut-offs of their fusion, near which they would need float32.
    runtime = "float32" if runtime == "auto" else runtime
    members = {name: load_model(path / name, runtime=runtime) for name in manifest.members}
    if {name: member.id for name, member in members.items()} != manifest.members:
        raise ModelError(f"The model in {path} is damaged: a member was replaced. Copy it again.")
    return MultimodalModel(members, manifest.decision, model_id)
