"""Building and loading the kind of head that a recipe asks for."""

from pathlib import Path
from typing import TYPE_CHECKING, cast

from safetensors.numpy import load_file

from mmrnet.model.modality import modality_named
from mmrnet.model.recipe import Recipe
from mmrnet.model.saved_head import SavedHead

if TYPE_CHECKING:
    from mmrnet.model.bag_head import BagHead
    from mmrnet.model.head import Head


def new_head(recipe: Recipe, width: int) -> "Head":
    """Build an untrained head for features of this width: the modality's own, or the usual one."""
    from mmrnet.model.head import Head
    from mmrnet.model.quadratic_head import QuadraticHead

    usual = QuadraticHead if recipe.head.is_quadratic else Head
    return modality_named(recipe.modality).head(recipe, width) or usual(recipe.head, width)


def load_head(recipe: Recipe, weights: Path) -> "SavedHead | BagHead":
    """Load a head for prediction. Only a modality's own needs torch."""
    arrays = load_file(weights)
    if not recipe.head.is_modalitys_own:
        return SavedHead(recipe.head, arrays)

    import torch

    with torch.device("meta"):
        head = new_head(recipe, len(arrays["centre"]))
    head.load_state_dict({name: torch.tensor(one) for name, one in arrays.items()}, assign=True)
    return cast("BagHead", head.eval())
