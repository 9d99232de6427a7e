"""Building and loading the kind of head that a recipe asks for."""

from pathlib import Path

import torch
from safetensors.torch import load_file

from mmrnet.model.head import Head
from mmrnet.model.modality import modality_named
from mmrnet.model.quadratic_head import QuadraticHead
from mmrnet.model.recipe import Recipe


def new_head(recipe: Recipe, width: int) -> Head:
    """Build an untrained head for features of this width: the modality's own, or the usual one."""
    usual = QuadraticHead if recipe.head.penalty and recipe.head.quadratic_share else Head
    return modality_named(recipe.modality).head(recipe, width) or usual(recipe.head, width)


def load_head(recipe: Recipe, weights: Path) -> Head:
    """Load a saved head."""
    state = load_file(weights)
    with torch.device("meta"):
        head = new_head(recipe, len(state["centre"]))
    head.load_state_dict(state, assign=True)
    return head.eval()
