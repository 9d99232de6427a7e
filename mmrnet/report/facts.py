"""What a run knows and a table of predictions does not."""

from collections.abc import Collection
from typing import Any

from pydantic import BaseModel

from mmrnet.codes import NO_SIGNAL_WARNING, PHANTOM_WARNING
from mmrnet.stats import Targets
from mmrnet.tables import Classes


class RunFacts(BaseModel, frozen=True, extra="forbid"):
    """Facts for the page. They are shown as given, so they must hold no identifier and no path.

    Attributes
    ----------
    warnings, warning_codes
        What must be said first, such as that the model knows only phantoms, and the code of each.
    notes
        How the run read its labels.
    card
        The rows of the model card.
    methods
        Paragraphs on how the model was made and used.
    cut_offs_from
        The patients on whom the table's cut-offs were fitted, as the end of a sentence.
    losses
        For each view and fold, each epoch's `training` and `held_out` loss.
    excluded
        How many patients never reached the table, by reason.
    corrections
        How many studies a person corrected, by kind.
    audit
        Findings, each with its `check`, whether it is `flagged`, and a `message`.
    view_groups
        The views of each part of the model that is compared with the whole.
    odds_ratios
        Those of the clinical facts in the development patients, as `metrics.json` holds them.
    development_without_reading
        How many development patients could not be used, because no single tumour was found.
    acquisition, learning_curve
        As `metrics.json` holds them.
    preprocessing
        A hash of the settings that prepared the images. Runs that share it give the same images
        the same hashes.
    remedy
        What to try, beside more patients, if the model does no better than chance.
    """

    classes: Classes | None = None
    targets: Targets = Targets()
    warnings: tuple[str, ...] = ()
    warning_codes: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    card: dict[str, str] = {}
    methods: tuple[str, ...] = ()
    cut_offs_from: str = ""
    losses: dict[str, list[list[dict[str, float]]]] = {}
    excluded: dict[str, int] = {}
    corrections: dict[str, int] = {}
    audit: tuple[dict[str, Any], ...] = ()
    view_groups: dict[str, tuple[str, ...]] = {}
    odds_ratios: dict[str, Any] = {}
    development_without_reading: int = 0
    acquisition: dict[str, Any] = {}
    learning_curve: tuple[dict[str, Any], ...] = ()
    preprocessing: str = ""
    remedy: str = ""


def model_warnings(codes: Collection[str]) -> dict[str, Any]:
    """Return the `warnings` and `warning_codes` among these that are about a model.

    Warnings about a case are left out, because they may hold its path.
    """
    own = [one for one in (PHANTOM_WARNING, NO_SIGNAL_WARNING) if one.code in codes]
    return {"warnings": own, "warning_codes": [one.code for one in own]}
