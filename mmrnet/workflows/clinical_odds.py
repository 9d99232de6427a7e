"""The odds ratios of a model's clinical facts, in its development patients."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from mmrnet.model.clinical import Fact, missing_facts
from mmrnet.stats.odds import odds_ratios
from mmrnet.tables import Patient


def clinical_odds(
    facts: Sequence[Fact],
    patients: Sequence[Patient],
    cells: Mapping[tuple[str, str], Mapping[str, str]],
) -> dict[str, Any]:
    """Return each fact's odds ratios, alone and adjusted, in the patients who have all the facts.

    A measurement's `unit` is the power of ten nearest to its standard deviation.
    """
    if not facts:
        return {}
    complete = [one for one in patients if not missing_facts(facts, cells[one.key])]
    labels, blocks = [one.label for one in complete], []
    terms: list[dict[str, Any]] = []
    for fact in facts:
        values = np.array([fact.values(cells[one.key][fact.name]) for one in complete])
        unit = None if fact.levels else float(10 ** np.log10(values.std() or 1).round())
        blocks.append(values / (unit or 1))
        reference, *levels = fact.levels or (None, None)
        about = {"fact": fact.name, "unit": unit, "reference": reference}
        for level, alone in zip(levels, odds_ratios(labels, blocks[-1]), strict=True):
            terms.append(about | {"level": level, "alone": asdict(alone)})
    for term, adjusted in zip(terms, odds_ratios(labels, np.hstack(blocks)), strict=True):
        term["adjusted"] = asdict(adjusted)
    return {"n": len(labels), "positives": sum(labels), "terms": terms}
