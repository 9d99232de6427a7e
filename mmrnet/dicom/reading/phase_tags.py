"""What a series' tags say about its contrast phase."""

import re
import unicodedata
from collections.abc import Iterable
from typing import Literal

Phase = Literal["unenhanced", "arterial", "portal venous", "delayed", "enhanced", "unknown"]
TIMED_PHASES: tuple[Phase, ...] = ("arterial", "portal venous", "delayed")
UNDECIDED_PHASES: tuple[Phase, ...] = ("enhanced", "unknown")

_CONTRAST = r"([ck]ontrast\w*|contr\w*|km|mdc|c?iv|injection|inj|c\b)"
_NOT_TREATMENT = r"(?![ -]?(op|tx|treat|ther|surg|chemo|tace|rt\b))"
# Words that look like intravenous contrast and are not.
_MISLEADING_WORDS = (
    r"\b(with |w/? ?)?(oral\w*|rectal\w*|po)\b( contrast\w*| km)?|contrast\w* oral\w*"
    r"|#pp\b|\bvp.?shunt"  # Siemens marks series for post-processing with #PP.
)
_WORDS: dict[Phase, str] = {
    "unenhanced": (
        rf"\b(non?|pre|without|sans|ohne|sin|sem|senza|zonder|bez|utan|uden|s/) ?-?{_CONTRAST}"
        r"|\b(un|non ?-?)enh\w*|\bnon ?-?(con|ce)\b|\bnat[iy]+[vfw]\w*|\bplain\b"
        rf"|\bpre ?-?con\b|\bpre\b{_NOT_TREATMENT}"
        rf"|\b(w/o|wo|without)\b( {_CONTRAST})?|\b(nc|ncct|nect|vnc|blanco|basale?|simple)\b"
        r"|\ba blanc\b|\bc-(?!\w)|kontrastsiz|平扫|平掃|単純|非造影|натив\w*|без (контраст\w*|ку)"
        r"|조영 ?전|비조영"
    ),
    "arterial": (
        r"\b(late |spat ?)?(art\b|arter|tetnic)|\b(cta|hap)\b|angio|corticomed"
        r"|动脉|動脈|(?<![a-z])a期|артери|동맥"
    ),
    "portal venous": (
        r"\bport(al|o|e?\b)|\b(spat|fruh)?ven(o|e[u]?s|\b|\d)|veineu|\b(pvp?|pp|vp)(\b|\d)|wrotn|zyln"
        r"|门脉|(静脉|靜脈|静脈)(?!注|增强|造影)|門脈|(?<![a-z])v期|портал|веноз|문맥|정맥"
        r"|\b([67]\d|80) ?(s|sec|sek|seg)\b"
    ),
    "delayed": (
        r"delay|\blate\b(?! (art|port|ven))|tardi|\bspat(phase)?\b(?! art)|equilib|excre[tc]"
        r"|\b(eqp?|dp)(\b|\d)|\b\d+ ?min\b|延迟|延遲|遅延|平衡|отсроч|지연"
    ),
    "enhanced": (
        r"[ck]ontrast|\b(ce|cect|km|mdc|c?iv|with|w|mit|avec|nephro\w*)\b|\benhanc|\bc\+|\+ ?c\b"
        rf"|\bpost\b{_NOT_TREATMENT}|inject|增强|增強|造影|контраст|조영"
    ),
}


def plain_words(text: str) -> str:
    """Lower the case, drop accents and underscores, and split words that run together."""
    text = re.sub(r"(?<=[a-z]{2})(?=[A-Z])", " ", text)
    letters = unicodedata.normalize("NFKD", text.casefold().replace("_", " "))
    return unicodedata.normalize("NFC", "".join(c for c in letters if not unicodedata.combining(c)))


def phase_in_words(description: str) -> Phase:
    """Return the one phase that a description names.

    Examples
    --------
    >>> phase_in_words("Abdomen KM venös"), phase_in_words("ABD W/WO CONTRAST")
    ('portal venous', 'unknown')
    """
    words = re.sub(_MISLEADING_WORDS, " ", plain_words(description))
    rest, denials = re.subn(_WORDS["unenhanced"], " ", words)
    timed = [phase for phase in TIMED_PHASES if re.search(_WORDS[phase], rest)]
    is_enhanced = bool(timed or re.search(_WORDS["enhanced"], rest))
    if denials:
        return "unknown" if is_enhanced else "unenhanced"
    return timed[0] if len(timed) == 1 else "enhanced" if is_enhanced else "unknown"


def ap_is_arterial(description: str, others: Iterable[str]) -> bool:
    """Tell whether "AP" names a phase, as it does where other series are "PP" or "EQP" instead.

    Elsewhere it may mean abdomen and pelvis, or anteroposterior.
    """
    ap, later = r"\bap(\b|\d)", r"(?<!#)\b(pv?p|vp|eqp|dp)(\b|\d)"
    return bool(re.search(ap, plain_words(description))) and any(
        re.search(later, words) and not re.search(ap, words) for words in map(plain_words, others)
    )


def phase_from_tags(
    *, description: str, contrast: str, delay_s: float | None, shares_description: bool
) -> tuple[Phase, str, bool]:
    """Return the phase, its evidence, and whether the description names it.

    A description that several passes share is ignored, since it cannot be true of them all.
    """
    named = phase_in_words(description)
    if named not in ("enhanced", "unknown") and not shares_description:
        return named, f"described as {description!r}", True
    if delay_s is not None and 5 <= delay_s <= 1800:
        phase: Phase = (
            "arterial" if delay_s < 50 else "delayed" if delay_s > 110 else "portal venous"
        )
        return phase, f"scanned {delay_s:.0f} s after the injection began", False
    if contrast:
        return "enhanced", f"contrast agent {contrast!r}", False
    if named == "enhanced":
        return named, f"described as {description!r}", False
    return "unknown", "the tags do not say", False
