"""Name what a label is the status of, such as MMR or KRAS."""

import re
from collections.abc import Iterable

from mmrnet.tables.columns import key, plain_header, words

MMR, MSI = "MMR", "MSI"

_GENE = re.compile(
    r"\b([knh] ?ras|b ?raf|egfr|pik3ca|tp53|her ?2|mlh ?1|pms ?2|msh ?[26])(?!\d)"
    r"|\b(ras|alk|pole|pten|idh[12]?)\b"
)
# Nearly every BRAF mutation that is reported is V600E, so tables use the two names alike.
_VARIANT = re.compile(r"\b(?!v600)[a-z]\d{2,4}[a-z]\b")
_REPAIR = {
    MMR: re.compile(r"\b(is)?[dp]?mmr|mismatch"),
    MSI: re.compile(r"\b(is|non)?ms[is]|microsatellite|\bms status"),
}
_FILLER = re.compile(
    r"labels?|target|class|y|true|ground|truth|gt|outcome|(sub)?type|group|category|is|has|of|"
    r"statu[st]|state|results?|befund|ergebnis|test|gene|molecular|mut|muta\w+|wt|wild|ihc|pcr|"
    r"ngs|yes|no|pos|neg|positive|negative|binary|final|unnamed|\d"
)


def target_of(header: str, values: Iterable[str] = ()) -> str:
    """Return the name that a label's header or its values give the target, or "".

    Examples
    --------
    >>> target_of("K-ras mutation status"), target_of("label", ["EGFR mutant", "WT"])
    ('KRAS', 'EGFR')
    >>> target_of("Lymph node status"), target_of("label", ["1", "0"])
    ('Lymph node', '')
    """
    header = re.sub(r"\(.*=.*\)", "", plain_header(header))
    for text in (header, " ".join(values)):
        spaced = " ".join(words(text))
        if genes := sorted({key(found[0]) for found in _GENE.finditer(spaced)}):
            variants = _VARIANT.findall(spaced) if text == header else []
            return " ".join(["/".join(genes), *variants]).upper()
        if repair := [name for name, pattern in _REPAIR.items() if pattern.search(spaced)]:
            return repair[0]
    parts = re.findall(r"[^\W_]+", header)
    return " ".join(part for part in parts if not _FILLER.fullmatch(part.casefold()))


def same_target(first: str, second: str) -> bool:
    """Tell whether two names can mean one target. MMR is MSI, and "" could be any."""
    keys = {key(MMR if key(name) == key(MSI) else name) for name in (first, second) if name}
    return len(keys) < 2
