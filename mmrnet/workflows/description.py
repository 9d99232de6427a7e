"""A model's card and methods, written from its real settings."""

from importlib.metadata import version

from mmrnet.core.model import Model
from mmrnet.report import RunFacts

__all__ = ["describe"]

_OPTIMIZERS = {"sgd": "SGD", "adam": "Adam", "adamw": "AdamW", "rmsprop": "RMSProp"}
_POOLINGS = {
    "mean": "the mean of its images' probabilities",
    "weighted": "the weighted mean of its images' probabilities",
    "top-k": "the mean logit of its highest-scoring images",
    "attention": "a gated-attention mean of its images' logits",
}


def describe(model: Model, *, notes: tuple[str, ...], split: str = "") -> RunFacts:
    """Return what a report says of a model. `split` says how its patients were divided."""
    recipe, manifest, decision = model.recipe, model.manifest, model.manifest.decision
    network, training, folds = recipe.network, recipe.training, recipe.split.folds
    start = (
        "given" if network.weights else "published pretrained" if network.pretrained else "random"
    )
    kept = "frozen, with a head trained on its features" if network.frozen else "fine-tuned"
    if start == "random" and not network.frozen:
        kept = "trained"
    if network.trainable_share < 1 and not network.frozen:
        kept += f" in the last {network.trainable_share:.0%} of its weight tensors"
    networks = (
        f"For each view ({', '.join(model.modality.views)}), {network.name} with {start} weights "
        f"was {kept}{f', in each of {folds} folds' if folds > 1 else ''}."
    )
    momentum = f", momentum {training.momentum:g}" if training.optimizer == "sgd" else ""
    falling = " falling along a cosine" if training.schedule == "cosine" else ""
    changes = ", ".join(
        name if limit is True else f"{name} {limit:g}" for name, limit in training.augment if limit
    )
    trained = (
        f"Training minimised class-balanced cross-entropy for {training.epochs} epoch(s) of "
        f"{training.images_per_patient} images a patient, in batches of {training.batch_size}, by "
        f"{_OPTIMIZERS[training.optimizer]} (rate {training.learning_rate:g}{falling}"
        f"{momentum}, weight decay {training.weight_decay:g}, seed {recipe.seed}), and kept the "
        "last epoch."
    )
    if changes and not network.frozen:
        trained += f" Images were augmented at random, up to: {changes}."
    calibration = "Probabilities come from Platt scaling of the cross-fitted held-out scores."
    rule = f"Positive from a probability of {decision.threshold:.4g}"
    if recipe.decision.rule == "double":
        bands = decision.bands if recipe.decision.by else {"all patients": decision.band}
        rule = "Indeterminate " + "; ".join(
            f"from {band.low:.4g} to {band.high:.4g} for {level}" for level, band in bands.items()
        )
    limits = []
    for name, (low, high) in manifest.gate.ranges.items():
        unit = model.modality.tolerances[name].unit
        low, high = (max(low, 0), min(high, 100)) if "share" in name else (low, high)
        limits.append(f"{name} is from {low:.0f} to {high:.0f}{unit}")
    usual = "; ".join([*limits, "and its features are usual"])
    gate = f"A case is declined unless: {usual}." if recipe.gate else "Off"
    precisions = [f"{name}: {check}." for name, check in manifest.precisions.items()]
    subjects = "phantoms" if manifest.phantom else "patients"
    libraries = ", ".join(
        f"{name} {version(name)}" for name in ("mmrnet", "torch", "timm", "gpytorch")
    )
    return RunFacts(
        classes=manifest.classes,
        targets=recipe.decision.targets,
        warnings=model.warnings,
        notes=notes,
        cut_offs_from="development patients whom the networks had not been trained on",
        methods=(
            split,
            model.modality.description,
            networks,
            trained,
            f"A view's score was {_POOLINGS[recipe.head.pooling]}.",
            decision.fusion.note,
            calibration,
            manifest.recalibration,
        ),
        card={
            "Model id": model.id,
            "Intended use": "Research only. It does not replace a test on tissue.",
            "Output": f"The probability of {manifest.classes.positive}",
            "Input": model.modality.description,
            "Made from": f"{manifest.patients} {subjects}",
            "Networks": networks,
            "Fusion": decision.fusion.note,
            "Decision": rule,
            "Domain gate": gate,
            "Precision": " ".join([*precisions, "Otherwise float32."]) if precisions else "float32",
            **({"Recalibration": manifest.recalibration} if manifest.recalibration else {}),
            "Limits": "Accuracy is known only for patients and scanners like those tested.",
            "Software of this run": libraries,
        },
    )
