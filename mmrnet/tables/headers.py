"""What the header of a hospital's spreadsheet says about its column."""

import re
from collections.abc import Collection, Iterable
from functools import lru_cache

from mmrnet.tables.columns import plain_header, words

_NUMBER = r"(id|ids|identifier|no|nr|num|number|nummer|code)"
_PATIENT = r"(patient(en|s)?|pat|pt|subject|participant)"
_RECORD = r"(mrn|pid|nhs|medical record|hospital (id|no|number))"

# On its own, "pT" is a tumour's stage.
PATIENT = re.compile(rf"(\w+ )?{_PATIENT} ?{_NUMBER}|(?!pt$){_PATIENT}|{_RECORD}( {_NUMBER})?")
ACCESSION = re.compile(rf"(ct )?(accession|acc) ?{_NUMBER}?")
FILE = re.compile(r"(\w+ )?(folder|file|directory|path) ?(name)?")
ID = re.compile(
    rf"{PATIENT.pattern}|{ACCESSION.pattern}|{FILE.pattern}"
    rf"|(?!row\b)(.* )?(id|identifier|barcode|pseudonym|uid|uuid)( .*)?"
    rf"|(case|study|record|sample|slide|specimen|fall) ?{_NUMBER}|case|(病人|患者|影像|住院)编?号"
)
PERSON = re.compile(
    rf"({_PATIENT} )?(s )?(full|first|last|given|family|middle|maiden|sur|fore|vor|nach)? ?names?"
    rf"|name of .*|{_PATIENT}name|(pre|pré)?nom|nombre|apellidos?|(.* )?initials|(患者)?姓名"
)
PRIVATE = re.compile(
    rf"{ID.pattern}|{PERSON.pattern}"
    r"|(.* )?(dob|d o b|born|birth ?(date|day)|date ?of ?birth|geb(urts)? ?datum|naissance"
    r"|geburtstag|geb|geboren|nascita|nascimento|geboortedatum|生年月日"
    r"|vorname|nachname|surname|prénom|cognome|apellidos?"
    r"|nacimiento|出生日期|ssn|social security|insurance|passport|(tele)?phone|tel|mobile|e ?mail"
    r"|address|street|post(al)? ?code|zip|mrn|accession|surgeon|physician|doctor|radiologist"
    r"|pathologist)( .*)?"
    rf"|(path|patho(logy|logie)?|histo(logy|logie)?|lab|biopsy|admission|inpatient|chart) {_NUMBER}"
    r"|birth|身份证号?|病理号|电话"
)
SITE = re.compile(
    r"(study |recruiting |treating )?(site|hospital|cent(er|re)|institution|clinic|klinik|zentrum)"
    r"( name| id| code)?|医院"
)
DATE = re.compile(r"(.* )?(date|datum|dob)( .*)?")

SEX = re.compile(rf"({_PATIENT} ?)?(sex|gender|geschlecht|sexe|sexo|性别)( m f| f m)?")
AGE = re.compile(rf"({_PATIENT} ?)?(age|alter|âge|edad|年龄)( (in )?(y|yrs?|years?|jahre)| at .*)?")
THICKNESS = re.compile(r"(ct )?(slice |section )?thickness( mm)?")
SCANNER = re.compile(r"(ct )?scanner")
SCAN_DATE = re.compile(r"((ct|scan|study|exam|imaging) )?date( of (ct|scan))?")

NUMBERED = re.compile(rf".+ {_NUMBER}|.*(nummer|号)|(no|nr|n[uú]m[eé]ro) (?!of ).+")
EVENT = re.compile(
    rf"{SCAN_DATE.pattern}|(.* )?(surgery|op|operation|resection|biopsy|diagnos\w+|dx|ct|scan|exam"
    r"|treatment|therapy|death|follow ?up|recurrence|relapse|progression|contact"
    r"|op[eé]ra\w+|chirurg\w+|cirug\w+|手[术術]\w*)( .*)?"
)
MEASUREMENT = re.compile(
    rf"(?!.* {_NUMBER}$)(.* )?(age|days|size|diameter|volumen?|vol|area|count|pressure|bp|nodes"
    r"|platelets?|plt|thrombo\w+|wbc|leu[ck]o\w+|\w+cytes|\w+phils|cea|afp|ca ?\d+|cost"
    r"|mm[23]?|cm[23]?|[mμud]?l|[gcp]tv|voxels?|firstorder|gl(cm|rlm|szm|dm))( .*)?"
)
CLINICAL = re.compile(
    rf"{SITE.pattern}|y?[cp]?[tnm]|(?!.* (by|notes?|comments?|remarks?|{_NUMBER})$)(.* )?"
    r"(stage|stadium|tnm|grade|grading"
    r"|differentiation|histolog\w+|morphology|diagnos\w+|(sub)?type|lo[ck]a\w+tion|location|side"
    r"|site|tissue|organ|treatment|therap\w+|chemo\w*|regimen|(neo)?adjuvant|surgery|procedure"
    r"|response|status|mutation|variant|[kn]ras|braf|egfr|mlh1|pms2|msh[26]|method|smok\w+|race"
    r"|ethnicity|sex|gender|scanner|manufacturer|vendor|kernel|phase)( .*)?"
)

LABELS = (
    re.compile(r"label"),
    re.compile(
        r"(?!.*\b(test(ed|ing)|done|performed|available|date|score|method|prob\w*|pred\w*)\b)"
        r"(.* )?([dp]? ?mmrd?|msi ?h?|mismatch|microsatellite|ms status)(status|状态)?( .*)?"
    ),
    re.compile(r"egfr( mutation)?( status)?|target|ground truth|(class|true) label"),
)
"""Headers of a label. A later pattern counts only where no header fits an earlier one."""

_ORGAN = re.compile(
    r"\b(colon|rectum|rectal|(recto)?sigmoid|ca?ecum|left|right|ascending|descending|transverse"
    r"|flexure|proximal|distal|stomach|antrum|lobe|liver|lung|node|metastasis)\b",
    re.IGNORECASE,
)


def holds_places(cells: Iterable[str]) -> bool:
    """Tell whether a column names hospitals. Under "site", many tables give the tumour's."""
    filled = list(filter(None, cells))
    return bool(filled) and not holds_organs(filled)


def holds_organs(cells: Collection[str]) -> bool:
    """Tell whether at least half of the cells name a part of the body."""
    return 2 * sum(bool(_ORGAN.search(cell)) for cell in cells) >= len(cells)


@lru_cache(maxsize=2**14)
def matches(header: str, meaning: re.Pattern[str]) -> bool:
    """Tell whether a header has this meaning, however it is spelled.

    Examples
    --------
    >>> matches("PatientBirthDate", PRIVATE), matches("Pat.-Nr.", PATIENT), matches("pT", ID)
    (True, True, False)
    """
    header = plain_header(header).replace("#", " no")
    apart = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", " ", header)
    return any(meaning.fullmatch(" ".join(words(text))) for text in (header, apart))


def matching(headers: Iterable[str], meaning: re.Pattern[str]) -> list[str]:
    """Return the headers that have this meaning."""
    return [header for header in headers if matches(header, meaning)]
