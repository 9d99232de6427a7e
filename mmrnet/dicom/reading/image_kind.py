"""Tell conventional CT slices from spectral results and projections, by a file's tags.

The standard's terms are those of Image Type value 4 (DICOM PS3.3, C.8.2.1.1.1). Scanners that
predate them say the same in their own words, in the image type, the description or the comments.
"""

import re
from functools import lru_cache
from typing import Literal

from mmrnet.dicom.reading.phase_tags import plain_words

ImageKind = Literal[
    "conventional", "one_energy", "monoenergetic", "virtual_unenhanced", "material", "projection"
]

ROUTINE_KEV = 70.0  # Iodine is about as bright as at 120 kV.
_ROUTINE_RANGE_KEV = (65, 80)
_MONO = (
    r"mono ?-?(e\b|e(?=\d)|energ\w*|chrom\w*|\+|plus)|\b(mono|vmi|vms|vme)(?![a-z])"
    r"|\bme(?= ?([4-9]|1\d)\d\b(?! ?m[lm]))"
)
_KEV = rf"(?<![\d.])(\d{{2,3}}(?:\.\d+)?)[ -]?ke ?v|(?:{_MONO}|\bkev)[ :=(-]*(\d{{2,3}})\b(?! ?mm)"
_IODINE = r"\b(iodine|iode?|jod)\b"
# Words about the injection or the protocol, which say nothing of the kind of image.
_MISLEADING_WORDS = (
    r"(\b(with|mit|avec|post|pre|after|apres|nach|iv|sans)|allerg\w*( to| a l.| gegen)?)"
    rf"[ :-]*{_IODINE}"
    rf"|{_IODINE}[ :-]*(\d{{3}}|\d+ ?ml|[ck]ontr|iv\b|km\b|allerg|inj)|\bmono[ -]?(phas|bolus)"
)
# The first that matches holds: an image without iodine may also name iodine, and its energy.
_WORDS: dict[ImageKind, str] = {
    "projection": (
        r"(?<![a-z])((thin|thick|slab|ax)?mips?|min ?-?ip|max ?-?ip|vrt)(?![a-z])"
        r"|(max|min)\w* intensity"
    ),
    "virtual_unenhanced": (
        r"(?<![a-z])((de)?vnc|vni|vue)(?![a-z]| axiale)"
        r"|\bvirt\w*\.? ?-?(non|un ?-?enh|nativ|plain|sans|sin)|(contrast\w*|nati\w+) virtu"
        r"|\bmat removed|iodine (remov|suppress)|suppressed iodine|\bwater ?[(/-] ?iod"
        r"|虚拟平扫|仮想単純"
    ),
    "material": (
        r"\bmat (specific|fractional|modified|value)|\bgsi md\b|\bmaterial (dens|decomp|spec)"
        rf"|basis material|{_IODINE}|\b(iodine|iod|jod)(map|karte|overlay)"
        r"|mg ?/ ?(cm3|cc)|\[mg ?/ ?ml|碘图|碘基"
        r"|\bz ?-?eff|\beff(ective)?[ -]?(z\b|atomic)|\belectron dens|\brho ?/? ?z\b|\buric acid"
        r"|\b(calcium|ca) ?-?supp|\bvn ?ca\b|\b(water|calcium|fat|hap) ?\((water|calcium|fat|hap)\)"
        r"|contrast-enh\w*\.? struct|\bsbi\b|\bpbv\b|\bsubtra[ck]t|\bbone remov|\bce ?-?boost"
        r"|\bpure ?(lumen|calcium)"
    ),
    "monoenergetic": rf"{_MONO}|(?<![a-z])ke ?v\b",
    # One tube of a Siemens dual-source scan, or the high-energy half of a GE scan.
    "one_energy": r"\b[ab] (sn ?)?\d{2,3} ?k ?v|\bgsi qc\b",
}
_NAMES: dict[ImageKind, str] = {
    "virtual_unenhanced": "a virtual non-contrast image",
    "material": "a material image, such as an iodine map",
    "projection": "a slab or a projection, such as a MIP",
}


@lru_cache(maxsize=256)
def image_kind(*texts: str, kev: float | None = None) -> tuple[ImageKind, float | None]:
    """Return the kind of image that the texts name, and its energy if it is monoenergetic.

    Examples
    --------
    >>> image_kind("Abdomen", "MonoE 50keV[HU]"), image_kind("Water(Iodine)")
    (('monoenergetic', 50.0), ('virtual_unenhanced', None))
    """
    words = re.sub(_MISLEADING_WORDS, " ", plain_words(" | ".join(texts)))
    kind = next((kind for kind, pattern in _WORDS.items() if re.search(pattern, words)), None)
    if kind != "monoenergetic" and (kind in _NAMES or not kev):
        return kind or "conventional", None
    if not kev and (stated := re.search(_KEV, words)):
        kev = float(stated[stated.lastindex or 0])
    return "monoenergetic", kev


def why_not_routine(kind: ImageKind, kev: float | None) -> str | None:
    """Say why images of this kind cannot stand in for conventional slices."""
    low, high = _ROUTINE_RANGE_KEV
    if kind == "monoenergetic" and not low <= (kev or 0) <= high:
        energy = f"at {kev:g} keV" if kev else "of unstated energy"
        return (
            f"it is a monoenergetic image {energy}, and only {low} to {high} keV is like routine CT"
        )
    return f"it is {_NAMES[kind]}" if kind in _NAMES else None
