"""Map the words that people use for a binary label to 0 and 1."""

import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from decimal import Decimal
from itertools import pairwise

import pandas as pd
from pydantic import SerializerFunctionWrapHandler, model_serializer

from mmrnet.errors import TableError
from mmrnet.tables.cohorts.targets import MMR, MSI, same_target, target_of
from mmrnet.tables.columns import key, words
from mmrnet.tables.messages import cell_error, listed, source_of
from mmrnet.tables.values import text_column


@dataclass(frozen=True)
class Classes:
    """The display names of label 0 and label 1.

    `target` is what they are the status of, such as "MMR" or "KRAS", and is empty where that is
    not known. Compare it with `same_target`: `==` looks at the two names alone.
    """

    negative: str
    positive: str
    target: str = field(default="", compare=False, repr=False)

    @model_serializer(mode="wrap")
    def _stored(self, handler: SerializerFunctionWrapHandler) -> dict[str, str]:
        # A model's id is the hash of what it stores, so a model without a target stores none.
        return {name: text for name, text in handler(self).items() if text}


@dataclass(frozen=True, kw_only=True)
class MappedLabels:
    """`labels` holds 0, 1 or None under the values' index; `notes` show the mapping.

    `excluded` are the rows whose label was set aside on request.
    """

    labels: pd.Series
    classes: Classes
    notes: tuple[str, ...]
    excluded: frozenset[int] = frozenset()


@dataclass(frozen=True)
class _Meaning:
    """What synonyms share. A word that we do not know is its own subject and has no `side`."""

    subject: str
    side: bool | None = None

    def opposite(self) -> "_Meaning":
        return _Meaning(self.subject, None if self.side is None else not self.side)


@dataclass(frozen=True)
class _Vocabulary:
    subject: str
    classes: Classes
    negative: str
    positive: str


_YES = _Meaning("yes or no", True)
_MSI_LOW = "msil|msilow"
_MMR = _Vocabulary(
    "mismatch repair",
    Classes("pMMR", "dMMR", MMR),
    "pmmr|mmrp|(mmr)?proficient(mmr)?|mmr(intact|retained)",
    "dmmr|mmrd|(mmr)?deficien(t|cy)(mmr)?|mmr(loss|lost)",
)
_MSI = _Vocabulary(
    "mismatch repair",
    Classes("MSS", "MSI-H", MSI),
    f"(mss|{_MSI_LOW})+|nonmsih?|(microsatellite|ms|msi)?stable",
    "msi(h|high|mut)?|(microsatellite)?(un|in)stable",
)
_MUTATION = _Vocabulary(
    "mutation",
    Classes("wild-type", "mutant"),
    "(egfr|kras|nras|braf)?(wild(type)?|wt|(un|non|not)mutated)",
    "(egfr|kras|nras|braf)?(mut|mutant|mutated|mutation)",
)
_STAIN = _Vocabulary("staining", Classes("retained", "lost"), "retained|intact", "lost|loss")
_PLAIN = _Vocabulary(
    _YES.subject,
    Classes("negative", "positive"),
    "0|false|no?|neg(ative)?|-",
    r"1|true|y(es)?|pos(itive)?|\+",
)
_VOCABULARIES = (_MMR, _MSI, _MUTATION, _STAIN, _PLAIN)
# Headers that name the test but not a result: a "positive" stain for MLH1 means proficient.
_TWO_WAY_HEADER = re.compile("mmr|mismatch|mlh1|msh2|msh6|pms2|ihc|microsatellite|^ms(status)?$")

_NO_RESULT = re.compile(
    r"(not?|never|un|non|nicht|niet|n[aã]o)(yet|been)?(test|done|perform|assess|evalu|determin"
    r"|examin|analy|report|record|request|availab|applicab|known|interpret|classif|specif|stain"
    r"|sequenc|result|data|info|tissue|sample|material|call|getest|bestimm|untersuch|durchgef"
    r"|beurteil|auswert|fait|r[ée]ali[sz]|évalu|effe[ct]tu|eseguit|valut|disponi"
    r"|verricht|bepaald)\w*"
    r"|n[dtek]|(qc|test|assay|technical)fail\w*|fail|notumou?r\w*"
    r"|unk|tb[dc]|qns|missing|ka|inconnue?|unbekannt|ausstehend|desconocido|desconhecido"
    r"|sconosciuto|onbekend|未(检测?|测|查|做|知|検査?|施行)|不明|미시행"
    r"|\w*(pending|await|failed|insufficient|inadequate|invalid|unknown|not(tested|done|performed))\w*"
)
_UNDECIDED = re.compile(
    r"\w*(equivocal|indetermin|inconclusive|ambiguous|unclear|uncertain|borderline|discordant"
    r"|doubtful|unklar|fraglich)\w*|.*\?"
)
_AGAINST_REST = " vs rest"

_Groups = dict[_Meaning, list[str]]


def map_labels(
    values: Iterable[object],
    *,
    header: str,
    positive: str | None = None,
    classes: Classes | None = None,
    target: str = "",
) -> MappedLabels:
    """Map a column of labels to 0, 1 and None.

    Parameters
    ----------
    values
        A column of `read_table`, or any values.
    header
        The column's header, which says whether 1/0 can be trusted to mean positive/negative.
    positive
        The value of the positive class. It is needed for words that are not known here.
    classes
        A trained model's classes. Label 1 is then the model's positive class.
    target
        The target's name, if it is known otherwise than from the header and the values.

    Raises
    ------
    TableError
        If a value is unknown, the positive class cannot be told without a guess, or the labels
        are of another target than `classes`.

    Examples
    --------
    >>> mapped = map_labels(["MSS", "msi_h", "NA"], header="status")
    >>> mapped.labels.tolist(), mapped.classes, mapped.classes.target
    ([0, 1, None], Classes(negative='MSS', positive='MSI-H'), 'MSI')
    """
    column = text_column(values).rename(header)
    against_rest = (positive or "").endswith(_AGAINST_REST)
    unlabelled = sorted(filter(is_open if against_rest else _has_no_result, column.unique()))
    column = column.mask(column.isin(unlabelled), "")
    if positive and against_rest:
        named = positive.removesuffix(_AGAINST_REST)
        column, positive = _against_rest(column, named)
        own = target_of(header, named.split("|"))
        target = target or (positive if "|" in named and own in ("", MMR, MSI) else own)
    groups = _group(column, explained=positive is not None or classes is not None)
    if not positive and _is_plain(groups) and _header_vocabulary(header) is None:
        raise TableError(
            f"{_where(column)}: under this header, {_spellings(groups)} could mean either class. "
            "Name the value of the positive class (such as dMMR) with --positive VALUE."
        )
    target = target or _target(header, column.unique().tolist())
    if classes is None:
        usual = _Meaning(next(iter(groups)).subject, True)
        chosen = _named(column, groups, positive) if positive else usual
        classes = replace(_class_names(column, groups, chosen), target=target)
    else:
        _require_target(column, target, classes)
        chosen = _as_in_model(column, groups, positive, classes)
    label_of = {text: int(meaning == chosen) for meaning in groups for text in groups[meaning]}
    labels = pd.Series(map(label_of.get, column.tolist()), column.index, dtype=object, name=header)
    notes = _notes(header, label_of, classes)
    if unlabelled:
        notes += (f"Column {header!r}: {listed(unlabelled)} read as no label.",)
    return MappedLabels(labels=labels, classes=classes, notes=notes)


def value_key(text: str) -> str:
    """Like `key`, but signs and decimals count: HER2+ is not HER2-, and -1 is not 1."""
    text = unicodedata.normalize("NFKC", text).replace("−", "-").strip()
    if re.fullmatch(r"[+-]?\d+([.,]\d+)?", text):
        return f"{Decimal(text.replace(',', '.')).normalize():f}"
    signs = "".join(re.findall(r"^[+<>≤≥-]=?|[+?-]+(?=\)?$)", text))
    return "".join(words(text)) + signs or text


def is_msi_low(text: str) -> bool:
    """Tell whether a label is MSI-L, in any spelling."""
    return bool(re.fullmatch(_MSI_LOW, key(text)))


def is_open(text: str) -> bool:
    """Tell whether a cell says that a test was not done, or that it decided nothing."""
    return _has_no_result(text) or bool(_UNDECIDED.fullmatch(value_key(text)))


def yes_or_no(text: str) -> bool | None:
    """Return True for 1, yes, positive and the like, False for their opposites, or else None."""
    meaning = _meaning(text)
    return meaning.side if meaning.subject == _YES.subject else None


def _has_no_result(text: str) -> bool:
    return bool(_NO_RESULT.fullmatch(key(text)))


def _target(header: str, texts: list[str]) -> str:
    """Name the target. Words such as dMMR and MSS do so whatever stands above them."""
    used = {known[0] for known in map(_known, filter(None, texts)) if known}
    own = [one.classes.target for one in (_MMR, _MSI) if one in used]
    return own[0] if own else target_of(header, texts)


def _require_target(column: pd.Series, target: str, classes: Classes) -> None:
    wanted = classes.target or _target("", [classes.negative, classes.positive])
    if not same_target(target, wanted):
        raise TableError(
            f"{_where(column)} holds labels of {target}, but the model predicts {wanted}. Name "
            f"the column for {wanted} with --label COLUMN. If the two are one target, call it "
            f"{wanted!r} in the table too."
        )


def _against_rest(column: pd.Series, named: str) -> tuple[pd.Series, str]:
    """Make two classes of many: the values that `named` lists, and all the others."""
    wanted = {value_key(text) for text in named.split("|")}
    present = {text: value_key(text) in wanted for text in column.unique() if text}
    if wanted - set(map(value_key, present)):
        raise TableError(
            f"{_where(column)} lacks a value of {named!r}; it holds {listed(present)}."
        )
    positive = " or ".join(named.split("|"))
    rest = f"other ({', '.join(sorted(text for text in present if not present[text]))})"
    return column.replace(
        {text: positive if own else rest for text, own in present.items()}
    ), positive


def _look_up(word: str) -> tuple[_Vocabulary, bool] | None:
    for vocabulary in _VOCABULARIES:
        for side, pattern in ((False, vocabulary.negative), (True, vocabulary.positive)):
            if re.fullmatch(pattern, word):
                return vocabulary, side
    return None


def _known(text: str) -> tuple[_Vocabulary, bool] | None:
    """Look a value up whole, or as synonyms side by side, such as "dMMR/MSI-H"."""
    if found := _look_up(value_key(text)):
        return found
    parts = [_look_up(value_key(part)) for part in re.split(r"[/(]", text)]
    meanings = {part and (part[0].subject, part[1]) for part in parts}
    return parts[0] if len(meanings) == 1 else None


def _meaning(text: str) -> _Meaning:
    known = _known(text)
    return _Meaning(known[0].subject, known[1]) if known else _Meaning(value_key(text))


def _where(column: pd.Series) -> str:
    return f"{source_of(column)}, column {column.name!r}"


def _spellings(groups: _Groups) -> str:
    return listed(spellings[0] for spellings in groups.values())


def _group(column: pd.Series, *, explained: bool) -> _Groups:
    """Gather the spellings of each class; there must be one class or two."""
    groups: _Groups = {}
    for text in sorted(set(column.tolist()) - {""}):
        groups.setdefault(_meaning(text), []).append(text)
    if not groups:
        raise TableError(f"{_where(column)} holds no labels. Fill it in, or use another column.")
    unknown = [text for meaning in groups if meaning.side is None for text in groups[meaning]]
    if undecided := list(filter(is_open, unknown)):
        raise cell_error(
            column,
            column.index[column == undecided[0]][0],
            "is not a known label, and belongs to neither class. Enter the final result, or leave "
            "the cell blank to exclude the patient.",
        )
    if unknown and (len(groups) > 2 or not explained):
        counts = column.value_counts()
        rarest = min(unknown, key=counts.get)
        raise cell_error(
            column,
            column.index[column == rarest][0],
            f"is not a known label (the column holds {_spellings(groups)}). "
            + (
                "Keep two classes: correct the other cells, or leave them blank to exclude them. "
                "If all are true classes, set some against the others: --positive 'A|B vs rest'."
                if len(groups) > 2
                else "Correct it, or name the positive class with --positive VALUE."
            ),
        )
    if len({meaning.subject for meaning in groups if meaning.side is not None}) > 1:
        raise TableError(
            f"{_where(column)} mixes kinds of label: {_spellings(groups)}. Use one pair of names."
        )
    return groups


def _header_vocabulary(header: str) -> _Vocabulary | None:
    """Say what a yes means under this header, or None where it could mean either class."""
    # A legend such as "(0=mutant)" or "(1=negative)" turns the usual reading round.
    for digit, word in re.findall(r"\b([01]) ?[=:] ?([^\W\d_]+)", header):
        if _meaning(word).side == (digit == "0"):
            return None
    parts = words(header)
    pairs = [first + second for first, second in pairwise(parts)]
    named = [
        found
        for word in (*pairs, *parts, key(header).removeprefix("is").removesuffix("status"))
        if (found := _look_up(word)) and found[0] is not _PLAIN
    ]
    if named:
        negated = not {"no", "non", "not"}.isdisjoint(parts) or not all(side for _, side in named)
        beside_mmr = named[0][0] is _MSI and "mmr" in parts
        return None if negated or beside_mmr else named[0][0]
    return None if _TWO_WAY_HEADER.search(key(header)) else _PLAIN


def _is_plain(groups: _Groups) -> bool:
    return all(meaning in (_YES, _YES.opposite()) for meaning in groups)


def _named(column: pd.Series, groups: _Groups, positive: str) -> _Meaning:
    chosen = _meaning(positive)
    if chosen not in groups and set(groups) != {chosen.opposite()}:
        raise TableError(
            f"{_where(column)} has no value {positive!r}. "
            f"Give --positive one of {_spellings(groups)}."
        )
    return chosen


def _as_in_model(
    column: pd.Series, groups: _Groups, positive: str | None, classes: Classes
) -> _Meaning:
    wanted = _meaning(classes.positive)
    same_names = set(groups) <= {wanted, _meaning(classes.negative)}
    if same_names and not _is_plain(groups):
        if positive and _meaning(positive) != wanted:
            raise TableError(
                f"{_where(column)}: --positive {positive} contradicts the model, whose positive "
                f"class is {classes.positive!r}. Leave the option out."
            )
        return wanted
    if positive:
        return _named(column, groups, positive)
    if _is_plain(groups):
        if same_names:
            return wanted
        vocabulary = _header_vocabulary(str(column.name))
        if wanted.side and vocabulary and vocabulary.subject in (wanted.subject, _YES.subject):
            return _YES
    raise TableError(
        f"{_where(column)} holds {_spellings(groups)}, but the model's classes are "
        f"{classes.negative!r} and {classes.positive!r}. Use those names, or give the value "
        f"that stands for {classes.positive!r} with --positive VALUE."
    )


def _class_names(column: pd.Series, groups: _Groups, chosen: _Meaning) -> Classes:
    if _is_plain(groups) and chosen == _YES:
        return (_header_vocabulary(str(column.name)) or _PLAIN).classes
    known = [_known(text) for spellings in groups.values() for text in spellings]
    if all(known) and not _is_plain(groups):
        used = {found[0] for found in known if found}
        usual = min(used, key=_VOCABULARIES.index).classes
        return usual if chosen.side else Classes(usual.positive, usual.negative)
    if len(groups) < 2:
        raise TableError(
            f"{_where(column)} holds only {_spellings(groups)}. Add patients of the other class."
        )
    (other,) = set(groups) - {chosen}
    return Classes(groups[other][0], groups[chosen][0])


def _notes(header: str, label_of: dict[str, int], classes: Classes) -> tuple[str, ...]:
    names = (classes.negative, classes.positive)
    sides = ("negative", "positive")
    notes = [
        f"Column {header!r}: {listed(texts)} read as the {sides[label]} class"
        + ("." if names[label] == sides[label] else f", {names[label]}.")
        for label in (1, 0)
        if (texts := [text for text in label_of if label_of[text] == label])
    ]
    low = {label for text, label in label_of.items() if re.search(_MSI_LOW, key(text))}
    return (*notes, *(f"MSI-L counts as {sides[label]}, together with MSS." for label in low))


def same_classes(first: Classes, second: Classes) -> bool:
    """Tell whether two models can be of one target, with the same class as the positive one."""
    try:
        mapped = map_labels([second.negative, second.positive], header="label", classes=first)
    except TableError:
        return False
    return mapped.labels.tolist() == [0, 1] and same_target(first.target, second.target)


def described_classes(classes: Classes) -> str:
    """Say what is predicted, as in "MMR dMMR against pMMR"."""
    return f"{classes.target} {classes.positive} against {classes.negative}".strip()
