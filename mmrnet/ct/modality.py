"""CT as a modality."""

from pathlib import Path

from mmrnet.ct.case_finder import CtFinder
from mmrnet.ct.explanation import write_heatmaps
from mmrnet.ct.preprocessor import CtPreprocessor
from mmrnet.ct.recipe import CtRecipe
from mmrnet.ct.tumour.preprocessor import TumourPreprocessor
from mmrnet.model.modality import AcquisitionFact, Modality
from mmrnet.progress import Progress

DEMO_PATIENTS = 120


def _preprocessor(recipe: CtRecipe, model: Path | None) -> CtPreprocessor:
    kind = TumourPreprocessor if recipe.ct.focus == "tumour" else CtPreprocessor
    return kind(recipe, model)


def _remedy(recipe: CtRecipe) -> str:
    if recipe.ct.focus == "tumour" or recipe.ct.roi:
        return ""
    return (
        "This model reads the whole body, of which a tumour is a very small part, so more patients "
        "alone may not help. Mark the tumours with masks or points (the column 'mask' or 'point'), "
        "and train with --recipe ct-tumour, which learns to find the tumour and reads it closely."
    )


def _card(recipe: CtRecipe) -> dict[str, str]:
    tumour = recipe.ct.tumour
    if recipe.ct.focus != "tumour" or not tumour.locate:
        return {}
    return {
        "Locator": f"Each of the locator's two networks was trained for {tumour.locator_steps:,} "
        f"steps, for tumours of about {tumour.diameter_mm:g} mm, and a new patient gets the mean "
        "of their logits. Unaided, it reports a region whose mean logit reaches "
        f"{tumour.threshold:g}, a threshold that was fixed before testing. With no such region, "
        "or several, there is no score."
    }


def _write_demo(folder: Path, progress: Progress) -> None:
    from mmrnet.ct.phantom_cohort import write_phantom_cohort

    write_phantom_cohort(folder, patients=DEMO_PATIENTS, progress=progress)


CT = Modality(
    recipe_type=CtRecipe,
    default_recipe="mmrnet",
    demo_recipe="ct-demo",
    acquisition_facts={
        "scanner": AcquisitionFact("scanner", is_in_card=True),
        "thickness": AcquisitionFact("slice thickness"),
        "phase": AcquisitionFact(
            "contrast phase",
            is_in_card=True,
            methods="The contrast phases of the series were {}.",
        ),
        "scan_length_mm": AcquisitionFact("scan length"),
        "slices": AcquisitionFact("number of slices", is_summed=True),
    },
    acquisition_table={
        "scanner": "Scanner",
        "kvp": "Tube voltage (kVp)",
        "kernel": "Reconstruction kernel",
        "thickness": "Slice thickness (mm)",
        "pixel_mm": "Pixel size (mm)",
        "phase": "Contrast phase",
    },
    remedy=_remedy,
    card=_card,
    recognises=lambda path: path.name.lower().endswith((".nii", ".nii.gz", ".nrrd", ".mha")),
    finder=CtFinder,
    preprocessor=_preprocessor,
    write_heatmaps=write_heatmaps,
    write_demo=_write_demo,
)
