"""Grouping the slides, tile folders or feature files on disk into cases."""

import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import compress
from pathlib import Path

from mmrnet.codes import Caution, Message, Reason
from mmrnet.errors import ImageError
from mmrnet.model.cases import Case, Listing
from mmrnet.progress import Progress
from wsi_bridge.barcodes import NonDiagnostic, barcode_in
from wsi_bridge.finding import Source, find_sources
from wsi_bridge.slide import slide_name


@dataclass(frozen=True)
class SlideImage:
    """A slide, or one scene of a slide that has several, with its tumour outlines."""

    path: Path
    scene: int | None
    outlines: Path | None

    @property
    def name(self) -> str:
        return slide_name(self.path, self.scene)


@dataclass(frozen=True, kw_only=True)
class Specimen:
    """A case's slides, tile files or feature files. `left_out` says why any others are unused."""

    slides: tuple[SlideImage, ...]
    tiles: tuple[Path, ...]
    features: tuple[Path, ...]
    left_out: tuple[Message, ...]
    warnings: tuple[Message, ...]


class SlideFinder:
    """A case is one patient's slides or feature files, or a folder of their tiles."""

    options = frozenset({"mpp", "outlines"})

    def __init__(self, sources: Callable[[Path], list[Source]] = find_sources) -> None:
        self._sources = sources

    def find(self, path: Path, options: Mapping[str, str]) -> list[Case]:
        """Return a case for each TCGA patient, and for each other slide or tile folder."""
        groups = defaultdict(list)
        for source in self._sources(path):
            groups[source.barcode.patient_id or source.path, source.is_tiles].append(source)
        if options.get("outlines") and sum(map(len, groups.values())) > 1:
            raise ImageError(
                f"{path} holds several slides, and outlines belong to one. "
                "Save each slide's outlines beside it, under its name with the ending .geojson.",
                Reason.ANNOTATION,
            )
        return [_case(sources, options, is_named=path.is_file()) for sources in groups.values()]

    def survey(self, folder: Path, progress: Progress) -> Iterator[Listing]:
        sources = {(one.path, one.barcode.patient_id): one for one in self._sources(folder)}
        patients_in = Counter(path for path, _ in sources)
        for done, source in enumerate(sources.values(), 1):
            barcode, problem = source.barcode, None
            progress("Finding slides", done, len(sources))
            if patients_in[source.path] > 1:
                problem = Message(
                    Reason.AMBIGUOUS,
                    "the folder has several patients' tiles; give each patient a folder",
                )
            elif barcode.non_diagnostic and not source.is_tiles:
                problem = Message(
                    Reason.NOT_DIAGNOSTIC,
                    f"not a diagnostic tumour slide: its barcode says {barcode.non_diagnostic}",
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
    used, left_out, warnings = [], [], []
    for source in sources:
        kind = None if source.is_tiles else source.barcode.non_diagnostic
        text = f"{source.path.name} is {kind} by its barcode"
        if kind and not is_named:
            text += ", and is left out unless the file itself is named."
            left_out.append(Message(Reason.NOT_DIAGNOSTIC, text))
            continue
        used.append(source)
        if kind:
            warnings.append(Message(Caution.NOT_DIAGNOSTIC, f"{text}."))
    files = tuple(file for source in used for file in source.files)
    slides: tuple[SlideImage, ...] = ()
    if sources[0].is_tiles:
        kinds = [barcode_in(file.name).non_diagnostic for file in files]
        files = tuple(compress(files, (kind is not NonDiagnostic.NORMAL for kind in kinds)))
        if count := kinds.count(NonDiagnostic.NORMAL):
            text = f"{count} tile(s) are normal tissue by their barcode, and are left out."
            left_out.append(Message(Reason.NOT_DIAGNOSTIC, text))
        # Tiles of frozen sections are published as cohorts of their own, so they are kept.
        if count := kinds.count(NonDiagnostic.FROZEN):
            text = f"{count} tile(s) are from a frozen section by their barcode."
            warnings.append(Message(Caution.NOT_DIAGNOSTIC, text))
    elif not sources[0].is_features:
        given = Path(options["outlines"]) if options.get("outlines") else None
        slides = tuple(image for source in used for image in _images(source, given, left_out))
    patient_id = sources[0].barcode.patient_id
    return Case(
        path=Path(os.path.commonpath([one.path for one in used or sources])),
        files=(*files, *(image.outlines for image in slides if image.outlines)),
        options=dict(options),
        content=Specimen(
            slides=slides,
            tiles=files if sources[0].is_tiles else (),
            features=files if sources[0].is_features else (),
            left_out=tuple(left_out),
            warnings=tuple(warnings),
        ),
        identifiers={"patient_id": patient_id} if patient_id else {},
    )


def _images(source: Source, outlines: Path | None, left_out: list[Message]) -> Iterator[SlideImage]:
    """Yield every scene of a slide or, if any has outlines, only the scenes that have them."""
    try:
        scenes = source.scenes(outlines)
    except ImageError as error:
        left_out.append(error.reason)
        return
    for scene, own in scenes.items():
        image = SlideImage(source.path, scene, own)
        if own or not any(scenes.values()):
            yield image
        else:
            text = f"{image.name} has no outlines, and is left out."
            left_out.append(Message(Reason.ANNOTATION, text))
