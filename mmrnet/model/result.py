"""The answer for one case."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from mmrnet.codes import Message
from mmrnet.storage import digest, safe_name, write_json

_SHOWN = ("patient_id", "accession", "study")
_MARKED_BY = {
    "mask": "as the given mask outlines it",
    "point": "outlined around the given point",
    "locator": "found automatically",
}


@dataclass(frozen=True, kw_only=True)
class Result:
    """What a model says of a case. For research use.

    Attributes
    ----------
    path
        Where the case's images are.
    status
        `ok`; `out-of-domain`, whose probability is kept as data and must not be shown to a
        clinician; or `refused`, with no figures. The last two have a `reason`.
    probability
        The calibrated probability of the model's positive class.
    call
        A class name, or `indeterminate`.
    threshold
        Youden's cut-off: a probability at or above it is positive.
    band_low, band_high
        The double threshold: negative below the first, and positive from the second up.
    rule
        Which of the two made the call.
    views
        Each view's own score from 0 to 1, before fusion and calibration.
    variance
        The Gaussian process's posterior variance, if the model has one.
    reason_code, warning_codes
        The stable codes of `reason` and of each of `warnings`, which they follow by themselves.
    source
        The series or slide that was used.
    tumour_mark, tumour_point, tumour_diameter_mm
        For a model of the tumour: what showed where it is (`mask`, `point` or `locator`), its
        centre as `x y z` in DICOM millimetres, and the diameter of a ball of its volume.
    identifiers
        What the files say of whose case it is, such as `patient_id` and `accession`.
    target
        What the classes are the status of, such as `MMR` or `KRAS`. Empty if that is not known.
    model
        The id of the model.
    """

    path: str
    status: Literal["ok", "out-of-domain", "refused"]
    probability: float | None = None
    call: str = "indeterminate"
    threshold: float | None = None
    band_low: float | None = None
    band_high: float | None = None
    rule: Literal["youden", "double"] = "youden"
    views: dict[str, float] = field(default_factory=dict)
    variance: float | None = None
    reason: str | None = None
    warnings: tuple[str, ...] = ()
    reason_code: str | None = None
    warning_codes: tuple[str, ...] = ()
    source: str | None = None
    tumour_mark: str | None = None
    tumour_point: str | None = None
    tumour_diameter_mm: float | None = None
    identifiers: dict[str, str] = field(default_factory=dict)
    target: str = ""
    model: str

    def __post_init__(self) -> None:
        if isinstance(self.reason, Message):
            object.__setattr__(self, "reason_code", self.reason.code.value)
        if codes := [one.code.value for one in self.warnings if isinstance(one, Message)]:
            object.__setattr__(self, "warning_codes", tuple(codes))

    def to_json(self) -> str:
        """Return one line of JSON."""
        return json.dumps(asdict(self), allow_nan=False)

    def to_text(self, positive: str) -> str:
        """Return a few lines for a person to read, given the name of the positive class."""
        whose = ", ".join(f"{n} {text}" for n, text in self.identifiers.items() if n in _SHOWN)
        lines = [f"{self.path} ({whose})" if whose else self.path, f"  Call: {self.call}"]
        if self.status != "ok":
            lines[-1] += f" ({self.status})"
        if self.target:
            lines.insert(1, f"  Target: {self.target} status")
        if self.status == "ok":
            rule = f" (cut-off {self.threshold:.3f})" if self.rule == "youden" else ""
            if self.rule == "double" and self.band_low is not None:
                rule = f" (uncertain from {self.band_low:.3f} to {self.band_high:.3f})"
            lines += [
                f"  Probability of {positive}: {self.probability:.3f}{rule}",
                "  Views: "
                + ", ".join(f"{view} {score:.2f}" for view, score in self.views.items()),
            ]
        lines += [
            f"  {text}" for text in (self.reason, self.source and f"From {self.source}") if text
        ]
        if self.tumour_mark:
            lines.append(f"  {self.tumour_text()}")
        lines += [f"  Warning: {warning}" for warning in self.warnings]
        return "\n".join([*lines, f"  Model {self.model}. For research use only."])

    def tumour_text(self) -> str:
        """Say where the tumour was taken to be, and on what grounds."""
        grounds = _MARKED_BY[str(self.tumour_mark)]
        return f"Tumour of {self.tumour_diameter_mm:.0f} mm at {self.tumour_point}, {grounds}"

    def save(self, folder: Path) -> Path:
        """Write the result as JSON under a name of its own, so that no other is overwritten."""
        target = folder / f"{safe_name(Path(self.path).name)}-{digest(asdict(self))[:8]}.json"
        write_json(asdict(self), target)
        return target

    def to_row(self) -> dict[str, Any]:
        """Return the cells of a table row."""
        cells = {name: value for name, value in asdict(self).items() if name != "identifiers"}
        lists = {name: " | ".join(cells[name]) for name in ("warnings", "warning_codes")}
        return cells | lists | {"views": json.dumps(self.views)}
