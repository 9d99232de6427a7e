"""H&E slides as a modality."""

from pathlib import Path

from mmrnet.codes import Reason
from mmrnet.model.cases import Case, Evidence, Preprocessed
from mmrnet.model.modality import AcquisitionFact, Modality
from mmrnet.progress import Progress
from wsi_bridge.case_finder import SlideFinder
from wsi_bridge.finding import looks_like_slides
from wsi_bridge.preprocessor import SlidePreprocessor
from wsi_bridge.recipe import SlideRecipe


def _write_heatmaps(
    preprocessor: SlidePreprocessor,
    case: Case,
    preprocessed: Preprocessed,
    evidence: Evidence,
    stem: Path,
) -> None:
    from wsi_bridge.explain import explain

    explain(case, preprocessed, evidence.scores, stem, preprocessor, evidence.notice)


def _write_demo(folder: Path, progress: Progress) -> None:
    from wsi_bridge.phantom import write_demo

    write_demo(folder, progress)


SLIDES = Modality(
    recipe_type=SlideRecipe,
    default_recipe="slide-msi",
    demo_recipe="slide-demo",
    acquisition_facts={
        "scanner": AcquisitionFact("scanner", is_in_card=True),
        "thickness": AcquisitionFact("section thickness"),
        "tiles": AcquisitionFact("number of tiles", is_summed=True),
        "mpp": AcquisitionFact("scan resolution"),
    },
    exclusion_kinds={Reason.NOT_DIAGNOSTIC: "not a diagnostic tumour slide"},
    recognises=looks_like_slides,
    finder=lambda recipe: SlideFinder(),
    preprocessor=SlidePreprocessor,
    write_heatmaps=_write_heatmaps,
    write_demo=_write_demo,
)
