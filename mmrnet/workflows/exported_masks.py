"""Give each study of a cohort the mask that its export holds, where there is no doubt which."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from mmrnet.tables.messages import listed
from mmrnet.workflows.inclusion import Member

_LISTED_STUDIES = 5


def names_a_segment(cells: Iterable[str], exported: Iterable[Mapping[str, str]]) -> bool:
    """Tell whether a column names segments of the export. Numbers may be those of the liver."""
    names = {one["segment"].casefold() for one in exported if one["segment"][:1].isalpha()}
    return any(cell.casefold() in names for cell in cells)


def with_exported_masks(
    members: Sequence[Member], as_cell: Callable[[Path], str]
) -> tuple[list[Member], list[str]]:
    """Fill in the masks that the spreadsheet leaves open, and return notes on what was done."""
    filled, unclear = [], []
    taken: Counter[str] = Counter()
    for member in members:
        exported = () if member.choices.keys() & {"mask", "point"} else member.listing.masks
        wanted = member.choices.get("segment", "").casefold()
        fitting = [one for one in exported if wanted in ("", one["segment"].casefold())]
        if len(fitting) == 1:
            mask, segment = as_cell(Path(fitting[0]["mask"])), fitting[0]["segment"]
            member = replace(member, choices={**member.choices, "mask": mask, "segment": segment})
            taken[segment or "unreadable"] += 1
        elif exported:
            each = (f"{one['segment']} in {Path(one['mask']).name}" for one in exported)
            unclear.append(f"{member.patient_id} has {listed(each)}")
        filled.append(member)
    notes = []
    if taken:
        names = listed((f"{name} ({count})" for name, count in taken.most_common()), limit=20)
        notes.append(
            f"{taken.total()} studies got their mask from a SEG or RTSTRUCT in the export. "
            f"Check that these segments are tumours: {names}."
        )
    if unclear:
        notes.append(
            f"{len(unclear)} studies got no mask, because it is not clear which segment in the "
            f"export is the tumour: {'; '.join(unclear[:_LISTED_STUDIES])}"
            f"{'; …' * (len(unclear) > _LISTED_STUDIES)}. Give its name in a column 'segment' of "
            "the spreadsheet, or its file in a column 'mask'."
        )
    return filled, notes
