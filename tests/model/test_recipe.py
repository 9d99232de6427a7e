import pytest

from mmrnet import load_recipe
from mmrnet.errors import RecipeError


def test_the_default_recipe_has_the_papers_settings():
    recipe = load_recipe()
    training = recipe.training
    assert (recipe.network.name, recipe.split.folds, recipe.fusion.length_scale) == (
        "resnet101",
        1,
        1,
    )
    assert (training.optimizer, training.learning_rate, training.weight_decay) == (
        "sgd",
        1e-3,
        5e-3,
    )
    assert (training.batch_size, training.epochs) == (128, 100)


def test_a_file_extends_a_built_in_recipe_and_keeps_site_names_as_typed(tmp_path):
    file = tmp_path / "mine.yaml"
    file.write_text(
        "\ufeffextends: ct-quick\ntraining: {learning_rate: 1e-4}\n"
        "split:\n  external_sites: [007, NO]\n  outer_folds: null\nct: {slices_per_axis: all}\n",
        encoding="utf-8",
    )
    recipe = load_recipe(file, {"network.pretrained": "false"})
    assert recipe.split.external_sites == ["007", "NO"]
    assert (recipe.split.folds, recipe.training.learning_rate) == (5, 0.0001)
    assert (recipe.network.frozen, recipe.network.pretrained) == (True, False)
    assert recipe.ct.slices_per_axis == "all"


@pytest.mark.parametrize(
    ("recipe", "settings", "message"),
    [
        ("mmrnet", {"training.epoch": 3}, "training.epoch is not a recipe key"),
        ("mmrnet", {"training.epochs": 0}, "training.epochs: .* greater than 0"),
        ("mmrnet", {"ct.window_hu": [400, 40]}, "lowest and the highest"),
        ("mmrnet", {"modality": "mri"}, "'mri' is not installed"),
        ("quick", {}, "No recipe 'quick'.*ct-quick"),
    ],
)
def test_a_bad_recipe_is_named(recipe, settings, message):
    with pytest.raises(RecipeError, match=message):
        load_recipe(recipe, settings)
