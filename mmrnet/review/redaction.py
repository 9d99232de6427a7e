"""Keeping names and labels off the page. Paths and series descriptions may hold either."""

import os
import re
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from itertools import islice
from pathlib import Path

from mmrnet.codes import Message
from mmrnet.dicom.reading.phase_tags import plain_words
from mmrnet.review.records import Note

_LISTED_FILES = 20_000
_HIDDEN = "…"
_WORD = re.compile(r"\d[\d.,/-]*\d[^\W_]*|[^\W_]+")
_QUOTED = re.compile(r"""(?<!\w)(['"]).*?\1(?!\w)""")
_PATH = re.compile(r"(?<![^\s(])/\S*[^\s.,;:)]")
# What describes a series or names a column, and says nothing about the patient.
_TECHNICAL = re.compile(
    r"""\d{1,3}([.,]\d{1,3})?(mm|s|sec|min|kv|kev|d)?|[bi][rvf]?\d\d[a-z]?|fc\d\d
    |abd(o|omen|ominal)?|pel(v|vis)?|becken|chest|thorax|lungs?|liver|body|head|neck|spine|bone
    |brain|colon|bowel|kidneys?|pancreas|cap|tap|ap|soft|tissue|mediastinum|routine|whole
    |ax(ial)?|cor(onal)?|sag(ittal)?|tra|oblique|mpr|mip|vrt?|recon|reformat|thin|thick|std
    |standard|sharp|smooth|idose|asir|aidr|safire|admire|supine|prone|scout|topogram|localizer
    |surview|dose|report|protocol|summary|screen|save|monitoring|premonitoring|bolus|tracker
    |art(erial|eriell)?|ven(ous|os|oes)?|port(al|alvenos)?|pvp?|delay(ed)?|late|early|phase
    |nativ(e)?|plain|unenhanced|enhanced|pre|post|non|with|without|and|w|wo|c|ce|iv|km|oral
    |contrast|iodine|vnc|mono|spectral|ct|cta|pet|ac|mm|sec|min|kev|kv
    |series|study|images?|pixel|slides?|tiles|data|masks?|segment|point|outlines|mpp|dicom|nifti""",
    re.VERBOSE,
)


def technical_words(text: str) -> str:
    """Return text with every word hidden that is not a known technical one.

    Examples
    --------
    >>> technical_words("Doe^Jane 1957-02-03 dMMR Abdomen venös 1.25 B30f")
    '… Abdomen venös 1.25 B30f'
    """

    def shown(word: re.Match[str]) -> str:
        is_known = all(map(_TECHNICAL.fullmatch, plain_words(word[0]).split()))
        return word[0] if is_known else _HIDDEN

    return re.sub(rf"{_HIDDEN}([\W_]*{_HIDDEN})+", _HIDDEN, _WORD.sub(shown, text))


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
        text = re.sub(rf"\bstudy \S+ in (?={re.escape(str(self._path))})", "", message)
        for name, instead in self._names:
            if name in text:
                text = re.sub(rf"(?<!\w){re.escape(name)}(?!\w)", instead, text)
        text = _PATH.sub("a file", re.sub(r"(this study|\[file\])([/:!]\[file\])+", "a file", text))
        text = _QUOTED.sub(lambda quoted: technical_words(quoted[0]), text)
        text = text.replace("[file]", "a file")
        return text[:1].upper() + text[1:]

    @cached_property
    def _names(self) -> list[tuple[str, str]]:
        """Each name with what stands for it, the longest first."""
        paths = [*paths_under(self._path), *self._others]
        below = {part for one in paths for part in one.parts[len(self._path.parts) :]}
        bare = {*below, *(one.name for one in paths)}
        names = {name: "[file]" for name in bare if technical_words(name) != name}
        names |= {str(one): "[file]" for one in paths}
        names |= {str(one): "the annotation file" for one in self._others}
        names |= dict.fromkeys({str(self._path), self._path.name} & names.keys(), "this study")
        return sorted(names.items(), key=lambda one: -len(one[0]))
