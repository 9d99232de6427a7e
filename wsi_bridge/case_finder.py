"""Grouping the slides and tile folders on disk into cases."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from mmrnet.codes import Message, Reason
from mmrnet.errors import ImageError
from mmrnet.model.cases import Case, Listing
from mmrnet.progress import Progress
from wsi_bridge.barcodes import NORMAL, barcode_in
from wsi_bridge.finding import Source, find_sources
from wsi_bridge.slide import slide_name

__all__ = ["SlideFinder", "Specimen"]


@dataclass(frozen=True, kw_only=True)
class Specimen:
    """A case's slides with the outlines of each, or else its ready-cut tiles.

    A file with several scenes is in `slides` once for each, and `scenes` has their numbers.
    `notes` are said of the case, and are why it is refused if it has neither.
    """

    slides: tuple[Path, ...] = ()
    scenes: tuple[int | None, ...] = ()
    outlines: tuple[Path | None, ...] = ()
    tiles: tuple[Path, ...] = ()
    notes: tuple[str, ...] = ()

    def name(self, index: int) -> str:
        return slide_name(self.slides[index], self.scenes[index])


class SlideFinder:
    """A case is one patient's slides, or a folder of their ready-cut tiles."""

    options = frozenset({"mpp", "outlines"})

    def find(self, path: Path, options: Mapping[str, str]) -> list[Case]:
        """Return a case for each TCGA patient, and for each other slide or tile folder."""
        groups = defaultdict(list)
        for source in find_sources(path):
            groups[source.barcode.patient_id or source.path, source.is_tiles].append(source)
        if options.get("outlines") and sum(map(len, groups.values())) > 1:
            raise ImageError(
                f"{path} holds several slides, and outlines belong to one. "
                "Put each slide's beside it, under its own name with the ending .geojson.",
                Reason.ANNOTATION,
            )
        return [_case(sources, options, is_named=path.is_file()) for sources in groups.values()]

    def survey(self, folder: Path, progress: Progress) -> Iterator[Listing]:
        sources = {(one.path, one.barcode.patient_id): one for one in find_sources(folder)}
        patients_in = Counter(path for path, _ in sources)
        for done, source in enumerate(sources.values(), 1):
            barcode, problem = source.barcode, None
            progress("Finding slides", done, len(sources))
            if patients_in[source.path] > 1:
                problem = Message(
                    Reason.AMBIGUOUS,
                    "the folder has several patients' tiles; give each patient a folder",
                )
            elif barcode.unsuitable and not source.is_tiles:
                problem = Message(
                    Reason.NOT_DIAGNOSTIC,
                    f"not a diagnostic tumour slide: its barcode says {barcode.unsuitable}",
                )
            yield Listing(
                path=source.path,
                name=str(source.path.relative_to(folder)),
                patient_id=barcode.patient_id,
                facts={"site": barcode.site},
                problem=problem,
            )

    def relist(self, listing: Listing, options: Mapping[str, str]) -> Listing:
        return listing


def _case(sources: Sequence[Source], options: Mapping[str, str], *, is_named: bool) -> Case:
    used = [one for one in sources if is_named or one.is_tiles or not one.barcode.unsuitable]
    verdict = "" if is_named else ", and is left out unless the file itself is named"
    notes = tuple(
        f"{one.path.name} is {one.barcode.unsuitable} by its barcode{verdict}."
        for one in sources
        if one.barcode.unsuitable and not one.is_tiles
    )
    files = tuple(file for one in used for file in one.files)
    if sources[0].is_tiles:
        # Tiles of frozen sections are published as cohorts of their own, so those are only named.
        kinds = {file: barcode_in(file.name).unsuitable for file in files}
        files = tuple(file for file in files if kinds[file] != NORMAL)
        notes = tuple(
            f"{count} tile(s) are {kind} by their barcode{', and are left out' * (kind == NORMAL)}."
            for kind, count in Counter(filter(None, kinds.values())).items()
        )
        specimen = Specimen(tiles=files, notes=notes)
    else:
        given = Path(options["outlines"]) if options.get("outlines") else None
        specimen = _slides(used, given, notes)
    patient_id = sources[0].barcode.patient_id
    return Case(
        path=Path(os.path.commonpath([one.path for one in used or sources])),
        files=(*files, *filter(None, specimen.outlines)),
        options=dict(options),
        content=specimen,
        identifiers={"patient_id": patient_id} if patient_id else {},
    )


def _slides(sources: Sequence[Source], outlines: Path | None, notes: tuple[str, ...]) -> Specimen:
    """List every scene of the slides, or of a slide with outlines, the scenes that have them."""
    rows: list[tuple[Path, int | None, Path | None]] = []
    for source in sources:
        try:
            scenes = source.scenes(outlines)
        except ImageError as error:
            notes += (str(error),)
            continue
        for scene, own in scenes.items():
            if own or not any(scenes.values()):
                rows.append((source.path, scene, own))
            else:
                notes += (f"{slide_name(source.path, scene)} has no outlines, and is left out.",)
    paths, numbers, files = zip(*rows, strict=True) if rows else ((), (), ())
    return Specimen(slides=paths, scenes=numbers, outlines=files, notes=notes)
