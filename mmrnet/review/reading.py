"""The work of a worker process: reading one study into the store."""

from collections.abc import Mapping
from functools import cache
from importlib import import_module
from pathlib import Path

import numpy as np

from mmrnet.ct.explanation import heat_on_grid, view_heats
from mmrnet.ct.preprocessor import CtPreprocessor
from mmrnet.ct.steps import Scan
from mmrnet.ct.tumour.logits import tumour_logits
from mmrnet.ct.tumour.preprocessor import TumourPreprocessor
from mmrnet.dicom.annotations import annotation_files
from mmrnet.errors import ImageError
from mmrnet.inference.predictor import Predictor
from mmrnet.model.cases import Case, Preprocessed
from mmrnet.model.modality import CaseFinder, Modality, Preprocessor, modality_named, modality_of
from mmrnet.model.recipe import load_recipe, parse_recipe
from mmrnet.review import cards, planes
from mmrnet.review.records import Heatmap, Reading, Request, Setup, Work
from mmrnet.review.redaction import Redactor, paths_under
from mmrnet.review.scans import describe_scan, open_for_viewing
from mmrnet.review.store import LAYERS, READING, Stored, make_room, name_for
from mmrnet.tables import CohortRow
from mmrnet.training.cache import preprocess_once
from mmrnet.workflows.preprocessing import case_of


def warm_up(setup: Setup) -> None:
    """Load what the first patient will need, before anyone waits for it."""
    import_module("scipy.ndimage")
    preprocessor = _model(setup.model).preprocessor if setup.model else None
    if isinstance(preprocessor, CtPreprocessor) and preprocessor.assets:
        tumour_logits(list(preprocessor.assets.values()), np.zeros((1, 1, 1), np.uint8))


def prepare(setup: Setup, work: Work, known: Stored | None) -> Stored:
    """Do some work, and return where its result lies. What is `known` is not made again."""
    study = _Study(setup, work.request)
    reading = known.reading() if known else None
    if known and reading and known.can_be_opened():
        stored, scan = known, None
    else:
        stored, reading, scan = study.read(is_needed=work.need != "card")
    if work.need == "heatmap":
        stored.save(name_for(work.request.point, "heatmap.json"), study.heatmap(stored, reading))
    if work.need == "card" and not stored.card(work.request.point):
        study.save_card(stored, reading, scan)
    return stored


_built_in_recipe = cache(load_recipe)


@cache
def _model(folder: Path) -> Predictor:
    return Predictor.load(folder, runtime="torch")


def _tools(setup: Setup, path: Path) -> tuple[Modality, CaseFinder, Preprocessor]:
    if setup.model:
        model = _model(setup.model)
        return model.modality, model.finder, model.preprocessor
    if setup.recipe:
        recipe = parse_recipe(setup.recipe)
    else:
        recipe = _built_in_recipe(modality_of([path]).default_recipe)
    modality = modality_named(recipe.modality)
    recipe = modality.adapted(recipe, [path])
    return modality, modality.finder(recipe), modality.preprocessor(recipe, None)


class _Study:
    def __init__(self, setup: Setup, request: Request) -> None:
        self._setup, self._request, self._options = setup, request, dict(request.options)
        self._modality, self._finder, self._preprocessor = _tools(setup, request.path)
        outlines = [Path(self._options["outlines"])] if "outlines" in self._options else []
        given = [Path(self._options["mask"])] if "mask" in self._options else []
        self._marks = [*given, *annotation_files(self._options), *outlines]
        self._redactor = Redactor(request.path, self._marks)

    def read(self, *, is_needed: bool) -> tuple[Stored, Reading, Scan | None]:
        """Read the images. A scan's volume is stored if it `is_needed`, or if there is room."""
        path, key, scan = self._request.path, self._request.key, None
        try:
            case = self._case(self._options)
        except ImageError as error:
            stored = Stored.start(key, paths_under(path))
            reading = Reading(problem=self._redactor.note(error.reason))
        else:
            # A folder's own time shows that a file was added to it.
            folders = {
                one for file in case.files for one in file.parents if one.is_relative_to(path)
            }
            stored = Stored.start(key, [*case.files, *folders, *self._marks])
            if isinstance(self._preprocessor, CtPreprocessor):
                reading, scan = self._read_scan(self._preprocessor, case, stored)
            else:
                reading = self._read_tiles(case, stored)
        if scan and make_room(2 * scan.voxels.size, is_needed=is_needed):
            planes.save_volume(scan.voxels, stored.volume)
        stored.save(READING, reading)
        return stored, reading, scan

    def save_card(self, stored: Stored, reading: Reading, scan: Scan | None) -> None:
        point, card, picture = self._request.point, cards.plain_card(reading), None
        if reading.affine:
            hu = scan.voxels if scan else np.load(stored.volume)
            scan = Scan(voxels=hu, affine=np.array(reading.affine), name="this study")
            layers = planes.load_layers(stored.file(LAYERS))
            reader = self._preprocessor
            field_mm = reader.field_mm if isinstance(reader, TumourPreprocessor) else None
            card, picture = cards.scan_card(reading, scan, layers, point, self._redactor, field_mm)
        elif reading.pictures:
            picture = cards.side_by_side([stored.file(one) for one in reading.pictures.values()])
        if picture is not None:
            card = card.model_copy(update={"picture": name_for(point, "card.jpg")})
            cards.save_picture(picture, stored.file(card.picture))
        stored.save(name_for(point, "card.json"), card)

    def heatmap(self, stored: Stored, reading: Reading) -> Heatmap:
        """Score the study as it is now marked, and store the evidence behind that score."""
        point, preprocessor = self._request.point, self._preprocessor
        if reading.problem or not self._setup.model or not (reading.affine or reading.pictures):
            return Heatmap(problem="There are no images that the model reads.")
        model, clicked = _model(self._setup.model), " ".join(map(str, point or ()))
        try:
            case = self._case({"point": clicked, **self._options})
            preprocessed = preprocess_once(preprocessor, case).open()
        except ImageError as error:
            return Heatmap(problem=self._redactor.text(str(error)))
        evidence = model.evidence(model.score([preprocessed]))
        if not isinstance(preprocessor, CtPreprocessor):
            pictures = self._modality.pictures(case, preprocessed, evidence.scores)
            return Heatmap(pictures=_save_pictures(pictures, stored, "heat"))
        bags = preprocessor.bags(preprocessed)
        heat = heat_on_grid(preprocessor, preprocessed, bags, view_heats(bags, evidence))
        own = {planes.HEAT: heat / max(heat.max(), 1e-12)}
        if preprocessed.tumour and preprocessed.tumour.mark != "mask":
            own["read"] = preprocessed.pixels[0] > 0
        layers = {
            name: planes.layer_on(np.array(reading.affine), voxels, preprocessed.geometry.affine)
            for name, voxels in own.items()
        }
        planes.save_layers(layers, stored.file(name := name_for(point, "heatmap.npz")))
        return Heatmap(layers=name, has_outline="read" in layers)

    def _case(self, options: Mapping[str, str]) -> Case:
        return case_of(self._finder, CohortRow(path=self._request.path, cells=options))

    def _read_scan(
        self, preprocessor: CtPreprocessor, case: Case, stored: Stored
    ) -> tuple[Reading, Scan | None]:
        viewable = open_for_viewing(preprocessor, case)
        if not (reading := stored.reading()):  # Otherwise only its volume was pruned.
            reading, layers = describe_scan(
                preprocessor, case, viewable, self._options, self._redactor
            )
            planes.save_layers(layers, stored.file(LAYERS))
        return reading, viewable.study.upright if viewable.study else None

    def _read_tiles(self, case: Case, stored: Stored) -> Reading:
        preprocessed: Preprocessed | None = None
        try:
            preprocessed = preprocess_once(self._preprocessor, case).open()
        except ImageError as error:
            reading = Reading(problem=self._redactor.note(error.reason))
        else:
            facts = preprocessed.facts
            reading = Reading(
                source=f"Kept tiles: {facts.get('tiles', len(preprocessed.pixels))}",
                facts=(f"scanned at {facts['mpp']} µm/px",) if facts.get("mpp") else (),
                warnings=tuple(map(self._redactor.note, preprocessed.warnings)),
                measures=cards.measured(preprocessed.measures, self._preprocessor.measures),
            )
        pictures = self._modality.pictures(case, preprocessed, {})
        return reading.model_copy(update={"pictures": _save_pictures(pictures, stored, "picture")})


def _save_pictures(pictures: Mapping[str, np.ndarray], stored: Stored, stem: str) -> dict[str, str]:
    names = {caption: f"{stem}-{number}.jpg" for number, caption in enumerate(pictures)}
    for caption, name in names.items():
        cards.save_picture(pictures[caption], stored.file(name))
    return names
