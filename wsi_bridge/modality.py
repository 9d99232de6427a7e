"""H&E slides as a modality."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from mmrnet.codes import Reason
from mmrnet.model.cases import Case, Evidence, Preprocessed
from mmrnet.model.modality import AcquisitionFact, Modality
from mmrnet.model.recipe import NetworkConfig
from mmrnet.progress import Progress
from wsi_bridge.case_finder import SlideFinder
from wsi_bridge.feature_bags import FeaturePreprocessor
from wsi_bridge.finding import find_feature_files, find_sources, holds_features, looks_like_slides
from wsi_bridge.pictures import pictures
from wsi_bridge.preprocessor import SlidePreprocessor
from wsi_bridge.recipe import SlideConfig, SlideRecipe

SAMPLED_PATHS = 25


def _are_features(paths: Sequence[Path]) -> bool:
    sample = [path for path in paths[:: len(paths) // SAMPLED_PATHS + 1] if path.exists()]
    return 2 * sum(map(holds_features, sample)) > len(sample)


def _adapted(recipe: SlideRecipe, paths: Sequence[Path]) -> SlideRecipe:
    """If most inputs are feature files, take out of a recipe all that comes before the head."""
    if not (recipe.network.precomputed or _are_features(paths)):
        return recipe
    logging.getLogger("mmrnet.slides").info(
        "These are feature files, so no encoder, tiling or choice of tumour is applied."
    )
    network = NetworkConfig(name="unnamed", pretrained=False, frozen=True, precomputed=True)
    slide = SlideConfig(features=recipe.slide.features)
    return recipe.model_copy(update={"network": network, "slide": slide})


def _finder(recipe: SlideRecipe) -> SlideFinder:
    return SlideFinder(find_feature_files if recipe.network.precomputed else find_sources)


def _preprocessor(
    recipe: SlideRecipe, model: Path | None = None
) -> SlidePreprocessor | FeaturePreprocessor:
    if recipe.network.precomputed:
        return FeaturePreprocessor(recipe)
    return SlidePreprocessor(recipe, model)


if TYPE_CHECKING:
    from mmrnet.model.head import Head

_ARCHITECTURES = {
    "classic-mil": "a recurrent network over the ten highest-scoring tiles (Campanella et al.)",
    "clam": "gated attention with an instance clustering loss (CLAM, Lu et al.)",
    "toad": "gated attention (TOAD, Lu et al.), without its second task or the patient's sex",
    "kat": "a kernel attention transformer (KAT, Zheng et al.)",
}


def _head(recipe: SlideRecipe, width: int) -> "Head | None":
    from wsi_bridge.mil import ARCHITECTURES

    name = recipe.head.architecture
    return ARCHITECTURES[name](recipe, width) if name else None


def _pooling(recipe: SlideRecipe) -> str:
    if not recipe.head.architecture:
        return ""
    return (
        f"the mean, over sub-bags of up to {recipe.training.bag_size} tiles, of their logits' "
        "percentiles among held-out sub-bags of the same size. Each sub-bag was read by "
        f"{_ARCHITECTURES[recipe.head.architecture]}"
    )


def _write_heatmaps(
    preprocessor: SlidePreprocessor | FeaturePreprocessor,
    case: Case,
    preprocessed: Preprocessed,
    evidence: Evidence,
    stem: Path,
) -> None:
    from wsi_bridge.explain import explain, explain_features

    if isinstance(preprocessor, FeaturePreprocessor):
        explain_features(case, preprocessed, evidence.scores, stem, evidence.notice)
    else:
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
        "encoder": AcquisitionFact("encoder of the features"),
        "mpp": AcquisitionFact("scan resolution"),
    },
    acquisition_table={
        "scanner": "Scanner",
        "mpp": "Scan resolution (µm per pixel)",
        "thickness": "Section thickness (µm)",
        "tiles": "Tiles analysed",
    },
    exclusion_kinds={Reason.NOT_DIAGNOSTIC: "not a diagnostic tumour slide"},
    head=_head,
    pooling=_pooling,
    recognises=looks_like_slides,
    special_recipe=lambda paths: "slide-features" if _are_features(paths) else "",
    adapted=_adapted,
    finder=_finder,
    preprocessor=_preprocessor,
    write_heatmaps=_write_heatmaps,
    pictures=pictures,
    write_demo=_write_demo,
)
