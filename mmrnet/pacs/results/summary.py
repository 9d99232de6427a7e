"""What a result says to a clinician, in the words that its report and its capture share."""

import datetime
import re
from dataclasses import dataclass, field

from mmrnet.codes import Reason
from mmrnet.dicom.reading.studies import Study
from mmrnet.model.result import Result
from mmrnet.pacs.results.sent import SentResult

RESEARCH_NOTICE = "For research use only. Not for diagnosis. A prediction, not a tissue test."
INDETERMINATE = "indeterminate"

_NO_RESULT = {
    "out-of-domain": "No result: outside the model's domain",
    "refused": "No result: could not be scored",
    "withdrawn": "No result: the earlier one is withdrawn",
}
# In place of the reasons for a researcher, which could be read as a finding and name options.
_NOT_LOCATED: dict[str | None, str] = {
    Reason.NO_TUMOUR: "The software could not locate a tumour in these images, so it makes no "
    "prediction. This does not rule out a tumour: the software can miss one.",
    Reason.SEVERAL_TUMOURS: "The software could not tell which of several regions is the tumour, "
    "so it makes no prediction. This is not a finding of several tumours: the software can "
    "mistake normal tissue for one.",
}
# Whatever follows, up to a space or the punctuation before one.
_REST_OF_PATH = r"\S*?(?=[.,:;)'\"]*(?:\s|$))"


@dataclass(frozen=True, kw_only=True)
class ResultSummary:
    """A result without what a clinician must not see: paths, and figures that mean nothing.

    `cut_offs` holds the one cut-off, the two ends of the uncertain band, or nothing. `tumour` says
    what a model of the tumour read.
    """

    status: str
    target: str = ""
    positive: str = ""
    call: str = INDETERMINATE
    probability: float | None = None
    cut_offs: tuple[float, ...] = ()
    reason: str
    warnings: tuple[str, ...] = ()
    source: str = ""
    tumour: str = ""
    model: str
    time: datetime.datetime = field(default_factory=lambda: datetime.datetime.now().astimezone())
    replaces: SentResult | None

    @property
    def number(self) -> int:
        return self.replaces.number + 1 if self.replaces else 1

    @property
    def title(self) -> str:
        return f"CT-predicted {self.target} status" if self.target else "CT-predicted status"

    @property
    def headline(self) -> str:
        if self.status in _NO_RESULT:
            return _NO_RESULT[self.status]
        return "Indeterminate" if self.call == INDETERMINATE else f"Predicted {self.call}"


def summarise(
    result: Result, study: Study, *, positive: str, replaces: SentResult | None, tumour: str
) -> ResultSummary:
    scored = result.status == "ok"
    bounds = (result.band_low, result.band_high) if result.rule == "double" else (result.threshold,)
    reason, source, *warnings = (
        _without_paths(text or "", study, result.path)
        for text in (result.reason, result.source, *result.warnings)
    )
    return ResultSummary(
        status=result.status,
        target=result.target or "MMR" * ("mmr" in positive.lower()),
        positive=positive,
        call=result.call if scored else INDETERMINATE,
        probability=result.probability if scored else None,
        cut_offs=tuple(bound for bound in bounds if scored and bound is not None),
        reason=_NOT_LOCATED.get(result.reason_code, reason),
        warnings=tuple(filter(None, warnings)),
        source=source,
        tumour=tumour if scored else "",
        model=result.model,
        replaces=replaces,
    )


def _without_paths(text: str, study: Study, root: str) -> str:
    """Known paths go first, the longest before its folders, since they may hold spaces."""
    files = {str(frame.source) for series in study.series for frame in series.frames}
    folders = {file.rpartition("/")[0] for file in files}
    known = {*files, *folders, *map(str, study.files), str(study.path), str(study), root}
    quoted = sorted((path for path in known if path and path in text), key=len, reverse=True)
    # A bare name, such as "CT" or "4", is a path only where it opens the text or goes on as one.
    patterns = [
        name if "/" in path or path == str(study) else rf"^{name}(?=:)|{name}/"
        for path, name in ((path, re.escape(path)) for path in quoted)
    ]
    any_path = "|".join([*patterns, r"(?:/|[A-Z]:\\)\S"])
    whole_study = {str(study), str(study.path), root}
    text = re.sub(
        rf"(?<![^\s('\"])(?:{any_path}){_REST_OF_PATH}",
        lambda match: "the study" if match[0] in whole_study else "a file",
        text,
    )
    text = re.sub(r"^(a file|the study)", lambda match: match[0].capitalize(), text)
    return " ".join("".join(c if c.isprintable() else " " for c in text).split())
