"""A model's card and methods, written from its real settings."""

import math
from collections import Counter
from collections.abc import Mapping
from importlib.metadata import version
from statistics import fmean

from mmrnet.inference.predictor import Predictor
from mmrnet.model.cases import Mark
from mmrnet.model.clinical import CLINICAL
from mmrnet.model.decision import Decision
from mmrnet.model.recipe import Recipe
from mmrnet.model.variants import Variant
from mmrnet.report import RunFacts
from mmrnet.workflows.preprocessing import PreprocessedCohort

_OPTIMIZERS = {"sgd": "SGD", "adam": "Adam", "adamw": "AdamW", "rmsprop": "RMSProp", "muon": "Muon"}
_MARKS: dict[Mark, str] = {"mask": "from a mask", "point": "from a point", "locator": "unaided"}
_POOLINGS = {
    "mean": "the mean of its images' probabilities",
    "weighted": "the weighted mean of its images' probabilities",
    "top-k": "the mean logit of its highest-scoring images",
    "attention": "a gated-attention mean of its images' logits",
}


def describe(
    model: Predictor,
    usable: PreprocessedCohort,
    *,
    notes: tuple[str, ...],
    split: str = "",
    runtime: str = "",
    unread: int = 0,
) -> RunFacts:
    """Return what a report says of a model, and of the images that it was run on.

    `split` says how the patients were divided. `runtime` is what ran the saved model on them.
    `unread` counts the development patients in whom no single tumour was found.
    """
    recipe, manifest, decision = model.recipe, model.manifest, model.manifest.decision
    network, folds = recipe.network, recipe.split.folds
    start = (
        "given" if network.weights else "published pretrained" if network.pretrained else "random"
    )
    kept = "frozen, with a head trained on its features" if network.frozen else "fine-tuned"
    if start == "random" and not network.frozen:
        kept = "trained"
    if network.trainable_share < 1 and not network.frozen:
        kept += f" in the last {network.trainable_share:.0%} of its weight tensors"
    networks = (
        f"For each view ({', '.join(model.preprocessor.views)}), {network.name} with {start} "
        f"weights was {kept}{f', in each of {folds} folds' if folds > 1 else ''}."
    )
    if network.precomputed:
        networks = (
            f"A head was trained on the given features{f' in each of {folds} folds' * (folds > 1)}."
        )
    is_gp = any(one.decision.fusion.method == "gp" for one in manifest.variants)
    scores = "cross-fitted " * (is_gp or decision.fusion.method == "gp") + "held-out scores"
    calibration = (
        "" if manifest.recalibration else f"Probabilities come from Platt scaling of the {scores}."
    )
    own_rows = {**model.modality.card(recipe), **_linear_models(model)}
    variants = {situation(model, one): one for one in manifest.variants}
    decisions = {
        f"Decision {name}": f"Fitted on {one.patients} held-out patients"
        f"{f', read {_MARKS[one.mark]}' if one.mark else ''}. "
        f"{_rule(one.decision, recipe).rstrip('.')}. {one.decision.fusion.note}"
        for name, one in variants.items()
    } or {"Fusion": decision.fusion.note, "Decision": _rule(decision, recipe)}
    limits = []
    for name, (low, high) in manifest.gate.ranges.items():
        measure = model.preprocessor.measures[name]
        low, high = max(low, measure.bounds[0]), min(high, measure.bounds[1])
        limits.append(f"{measure.name} is from {low:.0f} to {high:.0f}{measure.unit}")
    usual = "; ".join([*limits, "and " * bool(limits) + "its features are usual"])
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
        warning_codes=tuple(warning.code for warning in model.warnings),
        notes=notes,
        cut_offs_from="the patients of the recalibration"
        if manifest.recalibration
        else "development patients whom the networks had not been trained on"
        + " (separately for each variant in the model card)" * (len(variants) > 1),
        view_groups=_view_groups(model),
        development_without_reading=unread,
        remedy=model.modality.remedy(recipe),
        methods=(
            split,
            model.preprocessor.description,
            _images_read(model, usable),
            networks,
            _training(recipe),
            f"{'An image' if manifest.linear_models else 'A'} view's score was "
            f"{_POOLINGS[recipe.head.pooling]}.",
            *own_rows.values(),
            _variants(model),
            calibration,
            manifest.recalibration,
            f"Patients were scored by the runtime {runtime}."
            if runtime
            else "Scoring was in float32.",
        ),
        card={
            "Model id": model.id,
            "Intended use": "Research only. It does not replace a test on tissue.",
            **({"Target": f"{manifest.classes.target} status"} if manifest.classes.target else {}),
            "Output": f"The probability of {manifest.classes.positive}",
            "Input": model.preprocessor.description,
            "Made from": f"{manifest.patients} {subjects}"
            + f", of whom {unread} could not be used because no single tumour was found"
            * bool(unread),
            **{
                f"Development images by {name}": _counted(manifest.acquisition[name])
                for name, fact in model.modality.acquisition_facts.items()
                if fact.is_in_card and name in manifest.acquisition
            },
            "Made with": f"mmrnet {manifest.mmrnet_version}, preprocessing version "
            f"{manifest.preprocessing_version}",
            "Networks": networks,
            **own_rows,
            **decisions,
            "Domain gate": gate,
            "Precision": " ".join([*precisions, "Otherwise float32."]) if precisions else "float32",
            **({"Recalibration": manifest.recalibration} if manifest.recalibration else {}),
            "Limits": "Accuracy is known only for patients and scanners like those tested.",
            "Software of this run": libraries,
        },
    )


def _rule(decision: Decision, recipe: Recipe) -> str:
    if not decision.calibration.informative:
        return "It makes no call."
    if recipe.decision.rule == "youden":
        return f"Positive from a probability of {decision.threshold:.4g}"
    bands = decision.bands if recipe.decision.by else {"all patients": decision.band}
    return "Indeterminate " + "; ".join(
        f"from {band.low:.4g} to {band.high:.4g} for {level}" for level, band in bands.items()
    )


def situation(model: Predictor, variant: Variant, *, own_mark: bool = False) -> str:
    """Say which cases a variant is for, as in "from a point, without the clinical facts".

    With `own_mark`, the more exact marks that it also serves are left out.
    """
    optional = dict(model.preprocessor.optional_views)
    if model.manifest.clinical:
        optional["the clinical facts"] = (CLINICAL,)
    lacking = " or ".join(what for what, own in optional.items() if own[0] not in variant.views)
    views = f"without {lacking}" if lacking else "with every view"
    served = [m for m in _MARKS if model.manifest.variant_for(m, variant.views) is variant]
    served = [variant.mark] if own_mark and variant.mark else served
    return f"{' or '.join(map(_MARKS.__getitem__, served))}, {views}" if variant.mark else views


def _variants(model: Predictor) -> str:
    variants, text = model.manifest.variants, ""
    if any(one.mark in ("point", "locator") for one in variants):
        text = (
            "Each development patient was read once for each way of finding the tumour that their "
            "marks allowed: from a mask, from a point, and unaided. A reading in which the locator "
            "missed the marked tumour trained no view, but counted in the calibration. "
        )
    if len(variants) > 1:
        text += (
            f"Fusion, calibration and cut-offs were fitted for each of {len(variants)} variants, "
            "on the held-out patients who had its mark and views; the model card lists them. "
            "A patient was answered by the variant with the most of their views, for their own "
            "mark or else a less exact one."
        )
        return text
    return text + model.manifest.decision.fusion.note


def _linear_models(model: Predictor) -> dict[str, str]:
    """Describe the views that are a row of numbers, as rows of the card."""
    rows = {}
    for view, folds in model.manifest.linear_models.items():
        kept = fmean(sum(map(bool, one.weights)) for one in folds)
        penalty = "an elastic-net"
        inputs = f"{len(folds[0].weights)} features, of which it kept {kept:.0f} on average"
        if view == CLINICAL:
            penalty, inputs = (
                "a ridge",
                ", ".join(
                    f"{fact.name} ({', '.join(fact.levels)})" if fact.levels else fact.name
                    for fact in model.manifest.clinical
                ),
            )
        each = f", in each of the networks' {len(folds)} folds" * (len(folds) > 1)
        rows[f"View {view}"] = (
            f"The view {view} was a class-balanced logistic regression with {penalty} penalty"
            f"{each}, on {inputs}."
        )
    return rows


def _view_groups(model: Predictor) -> dict[str, tuple[str, ...]]:
    """Return the parts of a model that a report compares with the whole, if it has several."""
    preprocessor = model.preprocessor
    optional = {n.removeprefix("the "): own for n, own in preprocessor.optional_views.items()}
    groups: dict[str, tuple[str, ...]] = {CLINICAL: (CLINICAL,)} if model.manifest.clinical else {}
    kinds = dict.fromkeys(preprocessor.row_views[:1], preprocessor.row_views)
    for kind, views in (kinds | {"deep learning": preprocessor.views}).items():
        groups[kind] = views
        if optional:
            main = {*views}.difference(*optional.values())
            for phase, own in {"main phase": main, **optional}.items():
                groups[f"{kind}, {phase}"] = tuple(view for view in views if view in own)
    return groups if len(groups) > 1 else {}


def _images_read(model: Predictor, usable: PreprocessedCohort) -> str:
    """Say what was really read, where that is more than the recipe tells."""
    sentences = []
    for name, fact in model.modality.acquisition_facts.items():
        values = (str(case.details.facts.get(name, "")) for own in usable.images for case in own)
        if fact.methods and any(counts := Counter(values)):
            sentences.append(fact.methods.format(_counted(counts)))
    if several := [len(own) for own in usable.images if len(own) > 1]:
        sentences.append(
            f"{len(several)} of {len(usable.images)} patients had more than one series, study or "
            f"slide (up to {max(several)}). The images of all of them were pooled into one score."
        )
    return " ".join(sentences)


def _counted(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{name or 'not known'} ({n})" for name, n in Counter(counts).most_common())


def _training(recipe: Recipe) -> str:
    if recipe.head.penalty:
        return "Each head was a class-balanced ridge logistic regression on the mean features."
    training = recipe.training
    bag = min(training.images_per_bag, training.batch_size)
    images = math.ceil(training.images_per_patient / bag) * bag
    loss = "class-balanced cross-entropy"
    if training.balance_by or training.balance == "batches":
        within = f" in each level of {training.balance_by}" if training.balance_by else ""
        loss = f"cross-entropy, drawing each class{within} equally often,"
    momentum = f", momentum {training.momentum:g}" if training.optimizer == "sgd" else ""
    falling = " falling along a cosine" if training.schedule == "cosine" else ""
    text = (
        f"Training minimised {loss} for {training.epochs} epoch(s) of {images} images a patient, "
        f"in batches of up to {training.batch_size // bag * bag}, by "
        f"{_OPTIMIZERS[training.optimizer]} (rate {training.learning_rate:g}{falling}{momentum}, "
        f"weight decay {training.weight_decay:g}, seed {recipe.seed}), and kept the last epoch."
    )
    changes = ", ".join(
        name if limit is True else f"{name} {limit:g}" for name, limit in training.augment if limit
    )
    if changes and not recipe.network.frozen:
        text += f" Images were augmented at random, up to: {changes}."
    return text
