"""Keeping names and labels off the page. Paths and series descriptions may hold either."""

import os
import re
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from itertools import groupby, islice
from pathlib import Path

from mmrnet.codes import Message
from mmrnet.dicom.reading.phase_tags import plain_words
from mmrnet.review.records import Note

_LISTED_FILES = 20_000
_WORD = re.compile(r"\d[\d.,/-]*\d[^\W_]*|[^\W_]+")
_QUOTED = re.compile(r"""(?<!\w)(['"])(.*?)\1(?!\w)""")
_PATH = re.compile(r"(?<![^\s(])/\S*[^\s.,;:)]")
_STUDY, _FILE, _ANNOTATION = "this study", "a file", "the annotation file"
_SHORTEST_NAME = 3
# Messages are written for the command line. These make them read well on the page.
_REWORDINGS = (
    (rf"\bstudy \w+ in ({_STUDY}|{_FILE})", _STUDY),
    (rf"({_STUDY}|{_FILE})(/{_FILE})+", _FILE),
    (rf"^{_STUDY}: ", ""),
    (rf"^{_STUDY}(?= holds \d+ studies)", "this row's path"),
    (rf"(?<=mask) {_ANNOTATION}", ""),
    (r"(?<=\d) '…'(?= \()", ""),
    (r"say so with --series \S+cropped", "use it from the list of series"),
    (r"with --series( [\w+.-]*\d)?", "from the list of series"),
)
# What describes a series or names a column, and says nothing about the patient.
_TECHNICAL = re.compile(
    r"""\d{1,3}([.,]\d{1,3})?(mm|s|sec|min|kv|kev|d)?|[bi][rvf]?\d\d[a-z]?|fc\d\d
    |abd(o|omen|ominal)?|pel(v|vis)?|becken|chest|thorax|lungs?|liver|body|head|neck|spine|bone
    |brain|ch|ab|colon|bowel|kidneys?|pancreas|cap|tap|ap|soft|tissue|mediastinum|routine|whole
    |ax(ial)?|cor(onal)?|sag(ittal)?|tra|oblique|mpr|mip|vrt?|recon|reformat|thin|thick|std
    |standard|sharp|smooth|idose|asir|aidr|safire|admire|supine|prone|scout|topogram|localizer
    |surview|dose|report|protocol|summary|screen|save|monitoring|premonitoring|bolus|tracker
    |art(erial|eriell)?|ven(ous|os|oes)?|port(al|alvenos)?|pvp?|delay(ed)?|late|early|phase
    |nativ(e)?|plain|unenhanced|enhanced|pre|post|no|non|with|without|and|w|wo|c|ce|iv|km|oral
    |ohne|mit|sans|avec|contraste?|kontrast|iodine|vnc|mono|spectral|ct|cta|pet|ac|mm|sec|min|kev|kv
    |series|study|images?|pixel|slides?|tiles|data|masks?|segment|point|outlines|mpp|dicom|nifti""",
    re.VERBOSE,
)


def technical_words(text: str) -> str:
    """Return text as it is if all its words are known technical ones, and otherwise only those.

    Whole numbers then go too, because one beside an unknown word may be a label or an id. Dots
    stand for what is left out, since that may change the meaning of the rest.

    Examples
    --------
    >>> technical_words("Doe^Jane 1957-02-03 MSI_1 Abdomen venös 1.25 B30f")
    '… Abdomen venös 1.25 B30f'
    >>> technical_words("CH/AB/PEL ohne KM"), technical_words("Abdomen bez KM")
    ('CH/AB/PEL ohne KM', 'Abdomen … KM')
    """
    words = _WORD.findall(text)
    known = [word for word in words if all(map(_TECHNICAL.fullmatch, plain_words(word).split()))]
    if known == words:
        return text
    kept = (word if word in known and not word.isdecimal() else "…" for word in words)
    return " ".join(word for word, _ in groupby(kept))


def paths_under(path: Path) -> Iterator[Path]:
    """Yield the first files and folders in a folder, and the members of any zip among them."""

    def walk() -> Iterator[Path]:
        yield path
        for folder, folders, files in os.walk(path):
            yield from (Path(folder, name) for name in (*folders, *files))

    for found in islice(walk(), _LISTED_FILES):
        yield found
        if found.suffix.lower() == ".zip":
            with suppress(OSError, zipfile.BadZipFile), zipfile.ZipFile(found) as archive:
                yield from (found / name for name in archive.namelist()[:_LISTED_FILES])


class Redactor:
    """Rewrites the messages about one study, given its path and those of its annotations."""

    def __init__(self, path: Path, others: Iterable[Path] = ()) -> None:
        self._path, self._others = path, list(others)

    def note(self, message: Message) -> Note:
        return Note(message.code.value, self.text(message))

    def text(self, message: str) -> str:
        """Return a message without paths, file names and quoted free text."""
        paths, names = self._private
        text = _PATH.sub(_FILE, _replaced(message, paths))
        text = _QUOTED.sub(lambda quoted: f"'{technical_words(quoted[2])}'", text)
        text = _replaced(text, names)
        for pattern, instead in _REWORDINGS:
            text = re.sub(pattern, instead, text)
        return text[:1].upper() + text[1:]

    @cached_property
    def _private(self) -> tuple[dict[str, str], dict[str, str]]:
        """The whole paths and the bare names that a message may hold, with what stands for each."""
        inside = list(paths_under(self._path))
        paths = dict.fromkeys(map(str, inside), _FILE) | {str(self._path): _STUDY}
        paths |= dict.fromkeys(map(str, self._others), _ANNOTATION)
        parts = {part for one in inside for part in one.parts[len(self._path.parts) :]}
        names = {part: _FILE for part in parts if len(part) >= _SHORTEST_NAME}
        names |= {one.name: paths[str(one)] for one in (*self._others, self._path)}
        return paths, {name: one for name, one in names.items() if technical_words(name) != name}


def _replaced(text: str, replacements: Mapping[str, str]) -> str:
    for name in sorted(filter(text.__contains__, replacements), key=len, reverse=True):
        text = re.sub(rf"(?<!\w){re.escape(name)}(?!\w)", replacements[name], text)
    return text
