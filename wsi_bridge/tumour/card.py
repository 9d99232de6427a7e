"""What a finder's file says about itself."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, ValidationError, model_validator
from safetensors import SafetensorError, safe_open

from mmrnet.errors import ModelError, RecipeError
from mmrnet.model.recipe import Section
from wsi_bridge.recipe import Stain
from wsi_bridge.tumour.outlines import names_tumour

METADATA_KEY = "tumour_finder"

Kind = Literal["classifier", "fcn", "deeplabv3"]


class Card(Section):
    """How to build a finder, what it must be shown, and how it did on held-out data.

    Attributes
    ----------
    blueprint
        The timm architecture and its arguments.
    classes, tumour
        The name of each output, and the names that count as tumour.
    mpp, tile_px, stain
        The scale, size and stain normalisation of the network's input.
    phantom
        Whether it was trained on generated slides.
    held_out
        Measures on data that took no part in training. An imported network has none.
    seen, all_slides_known
        Hashes of the slides and patients that it was made from, to be compared with
        `Preprocessed.source_hashes`; and whether they cover all of its training data.
    """

    format: Literal[1] = 1
    kind: Kind
    blueprint: dict[str, Any]
    classes: tuple[str, ...] = Field(min_length=2)
    tumour: tuple[str, ...] = Field(min_length=1)
    mpp: PositiveFloat
    tile_px: PositiveInt
    stain: Stain
    phantom: bool = False
    held_out: dict[str, float | int | str] = Field(default_factory=dict)
    seen: tuple[str, ...] = ()
    all_slides_known: bool = False

    @model_validator(mode="after")
    def _tumour_is_some_of_the_classes(self) -> Self:
        if not set(self.tumour) < set(self.classes):
            raise ValueError("the tumour classes must be some of the classes, and not all")
        return self

    @property
    def is_tumour(self) -> list[bool]:
        """For each output, whether it counts as tumour."""
        return [name in self.tumour for name in self.classes]

    def to_text(self) -> str:
        """Describe the finder and its held-out measures in a few lines."""
        lines = [
            f"Tumour finder ({self.kind}, {self.blueprint['architecture']}): {self.tile_px} px at "
            f"{self.mpp:.3g} µm/px, stain normalisation: {self.stain}. For research use.",
            f"Tumour class: {', '.join(self.tumour)}.",
        ]
        if held := self.held_out:
            first = "accuracy" if self.kind == "classifier" else "dice"
            names = [name for name in (first, "sensitivity", "specificity") if name in held]
            measures = ", ".join(
                f"{name.replace('dice', 'Dice')} {held[name]:.3f}" for name in names
            )
            lines.append(
                f"On {held['tiles']} tiles of {held['groups']} held-out {held['split_by']}(s): "
                f"{measures}."
            )
            if any(float(held[name]) < 0.5 for name in names):
                lines.append("That is too poor to use. Add examples, or train for more epochs.")
        if self.phantom:
            lines.append("It was trained on phantoms, and says nothing about real tissue.")
        return "\n".join(lines)


def read_card(path: Path) -> Card:
    """Read a finder's card without its weights, or raise `ModelError`."""
    remedy = "Make one with 'mmrnet train-tumour', which also imports published classifiers."
    if not path.is_file():
        raise ModelError(f"There is no tumour finder at {path}. {remedy}")
    try:
        with safe_open(path, "np") as file:
            return Card.model_validate_json((file.metadata() or {})[METADATA_KEY])
    except (OSError, SafetensorError, KeyError) as error:
        raise ModelError(f"{path} is damaged, or is not a tumour finder. {remedy}") from error
    except ValidationError as error:
        raise ModelError(f"{path} is a finder of an unknown version. Upgrade mmrnet.") from error


def tumour_classes(classes: Sequence[str], named: Sequence[str]) -> tuple[str, ...]:
    """Return the classes named as tumour, or else the only one whose name plainly says so."""
    named = [named] if isinstance(named, str) else named
    chosen = tuple(dict.fromkeys(named or filter(names_tumour, classes)))
    if chosen and set(chosen) < set(classes) and (named or len(chosen) == 1):
        return chosen
    raise RecipeError(
        f"Which of the classes {', '.join(classes[:20])} is tumour? Name one or more of them, "
        "but not all, with --tumour."
    )
