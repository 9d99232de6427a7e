"""A model's card and methods, written from its real settings."""

import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from statistics import fmean

from mmrnet.inference.predictor import Predictor
from mmrnet.model.cases import Mark
from mmrnet.model.clinical import CLINICAL
from mmrnet.model.decision import Decision
from mmrnet.model.recipe import Recipe
from mmrnet.model.variants import Variant
from mmrnet.report import RunFacts
from mmrnet.storage import digest
from mmrnet.training.readings import Localising
from mmrnet.workflows.acquisition import acquisition
from mmrnet.workflows.preprocessing import PreprocessedCohort

INTENDED_USE = "Research only. It does not replace a test on tissue."
_ARCHITECTURES = {
    r"resnet(\d+)": r"ResNet-\1",
    r"densenet(\d+)": r"DenseNet-\1",
    r"vgg(\d+)": r"VGG-\1",
    r"efficientnet_b(\d)": r"EfficientNet-B\1",
    r"convnext_(tiny|small|base|large)": r"ConvNeXt-\1",
    r"inception_v(\d)": r"Inception-v\1",
    r"vit_(tiny|small|base|large|huge|giant)_\w+": r"a \1 vision transformer",
}
_AUGMENTATIONS = {
    "rotate_deg": "rotation by up to {:g}°",
    "shift": "translation by up to {:.0%}",
    "zoom": "scaling by up to {:.0%}",
    "flip": "flipping",
    "brightness": "changes of brightness by up to {:.0%}",
    "contrast": "changes of contrast by up to {:.0%}",
    "saturation": "changes of saturation by up to {:.0%}",
    "hue": "changes of hue by up to {:.0%}",
    "stain": "changes in the amount and colour of each stain (strength {:g})",
    "blur_px": "blurring by up to {:g} pixels",
}
_PRECISIONS = {
    "int8": "8-bit integer",
    "float16": "16-bit floating-point",
    "bfloat16": "16-bit floating-point",
}
_OPTIMIZERS = {
    "sgd": "stochastic gradient descent",
    "adam": "Adam",
    "adamw": "AdamW",
    "rmsprop": "RMSProp",
    "muon": "Muon",
}
_MARKS: dict[Mark, str] = {"mask": "from a mask", "point": "from a point", "locator": "unaided"}
_POOLINGS = {
    "mean": "the mean probability of its images",
    "weighted": "the weighted mean probability of its images",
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
    cohorts: Sequence[str] = (),
) -> RunFacts:
    """Return what a report says of a model, and of the images that it was run on.

    `split` says how the patients were divided. `runtime` is what ran the saved model on them.
    `unread` counts the development patients in whom no single tumour was found. `cohorts` names
    that of each usable patient, or is "" for one who is in none. The default is their `split`.
    """
    recipe, manifest, decision = model.recipe, model.manifest, model.manifest.decision
    networks = _networks(model)
    pooling = _POOLINGS[recipe.head.pooling]
    if recipe.head.penalty and recipe.head.quadratic_share:
        pooling = "the mean of its images' logits"
    is_gp = any(one.decision.fusion.method == "gp" for one in manifest.variants)
    scores = "cross-fitted " * (is_gp or decision.fusion.method == "gp") + "scores"
    calibration = (
        f"Probabilities were calibrated by Platt scaling of the held-out patients' {scores}."
    ) * (not manifest.recalibration)
    pooling = (
        f"The score of {'an image' if manifest.linear_models else 'a'} view was "
        f"{model.modality.pooling(recipe) or pooling}."
    )
    formats = [one.rpartition("-")[2] for one in runtime.split(" or ")]
    widths = sorted({_PRECISIONS.get(one, "32-bit floating-point") for one in formats})
    arithmetic = f"in {' or '.join(widths)} arithmetic"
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
        limits.append(
            f"{measure.name} is from {measure.shown(low)} to {measure.shown(high)}{measure.unit}"
        )
    usual = "; ".join([*limits, "and " * bool(limits) + "its features are usual"])
    gate = f"A case is declined unless: {usual}." if recipe.gate else "Off"
    precisions = [f"{name}: {check}." for name, check in manifest.precisions.items()]
    subjects = "phantoms" if manifest.phantom else "patients"
    names = {"mmrnet": "mmrnet", "torch": "PyTorch", "timm": "timm", "gpytorch": "GPyTorch"}
    libraries = _listed([f"{name} {version(package)}" for package, name in names.items()])
    cohorts = cohorts or [patient.split or "all" for patient in usable.patients]
    reader = model.preprocessor
    reader = reader.survey if isinstance(reader, Localising) else reader
    return RunFacts(
        classes=manifest.classes,
        targets=recipe.decision.targets,
        warnings=model.warnings,
        warning_codes=tuple(warning.code for warning in model.warnings),
        notes=notes,
        cut_offs_from="the patients of the recalibration"
        if manifest.recalibration
        else "development patients whom the networks had not been trained on"
        + " (separately for each situation)" * (len(variants) > 1),
        view_groups=_view_groups(model),
        development_without_reading=unread,
        acquisition=acquisition(usable, cohorts, model.modality.acquisition_table),
        # The settings do not say which encoder made a feature file, and the model does.
        preprocessing=digest([reader.settings, recipe.network.precomputed and model.id])[:16],
        remedy=model.modality.remedy(recipe),
        methods=(
            _paragraph("Patients", split),
            _paragraph("Images", model.preprocessor.description, _images_read(model, usable)),
            _paragraph("Model", networks, pooling, *own_rows.values()),
            _paragraph("Training", _training(recipe)),
            _paragraph("Probabilities", _variants(model), calibration, manifest.recalibration),
            _paragraph("Software", f"Scores were computed with {libraries}, {arithmetic}."),
        ),
        card={
            "Model id": model.id,
            "Intended use": INTENDED_USE,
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


def _paragraph(heading: str, *sentences: str) -> str:
    return " ".join([f"{heading}.", *filter(None, sentences)]) if any(sentences) else ""


def _listed(items: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(items[:-1]), items[-1]]))


def _networks(model: Predictor) -> str:
    network, folds, views = model.recipe.network, model.recipe.split.folds, model.preprocessor.views
    name = f"the network {network.name}"
    for pattern, usual in _ARCHITECTURES.items():
        if match := re.fullmatch(pattern, network.name.partition(".")[0]):
            name = f"{match.expand(usual)} (timm model {network.name})"
    start = "published pretrained" if network.pretrained else "random"
    start = "our own pretrained" if network.weights else start
    text = f"Image features were extracted by {name}, with {start} weights. "
    if network.precomputed:
        text = "A classifier was trained on the precomputed features"
    elif network.frozen:
        text += "The weights were kept fixed, and a classifier was trained on the features"
    else:
        text += f"The network was {'trained' if start == 'random' else 'fine-tuned'}"
        if network.trainable_share < 1:
            text += f" in the last {network.trainable_share:.0%} of its weight tensors,"
        text += " together with a classifier"
    if len(views) > 1:
        text += f", separately for each view ({_listed(views)})"
    text += "."
    if folds > 1:
        text += f" One was trained in each of the {folds} folds, and their scores were averaged."
    return text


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
            "missed the marked tumour was left out of training, but counted in the calibration. "
        )
    if len(variants) > 1:
        text += (
            f"Fusion, calibration and cut-offs were fitted separately for {len(variants)} "
            "situations (a way of finding the tumour, and a set of available views), "
            "on the held-out patients who were in that situation. A patient's probability came "
            "from the situation that used the most of their views, with their own way of finding "
            "the tumour or else a less exact one. "
        )
    methods = {one.decision.fusion.method for one in variants or [model.manifest]}
    if len(variants[0].views if variants else model.preprocessor.views) > 1:
        kernel = model.recipe.fusion.kernel.replace("matern-", "Matérn ")
        ways = ["a Gaussian process with a " + kernel + " kernel"] * ("gp" in methods)
        ways += ["their mean"] * ("mean" in methods)
        joined = " or, where the patients were too few for that, by ".join(ways)
        text += f"The scores of the views were combined by {joined}."
    return text.rstrip()


def _linear_models(model: Predictor) -> dict[str, str]:
    """Describe the views that are a row of numbers, as rows of the card."""
    rows = {}
    for view, folds in model.manifest.linear_models.items():
        kept = fmean(sum(map(bool, one.weights)) for one in folds)
        penalty = "an elastic-net"
        inputs = f"{len(folds[0].weights)} features, of which {kept:.0f} were retained on average"
        if view == CLINICAL:
            penalty, inputs = (
                "a ridge",
                ", ".join(
                    f"{fact.name} ({', '.join(fact.levels)})" if fact.levels else fact.name
                    for fact in model.manifest.clinical
                ),
            )
        each = f", fitted in each of the {len(folds)} folds" * (len(folds) > 1)
        rows[f"View {view}"] = (
            f"The {view.replace('-', ' ')} score came from a class-balanced logistic regression "
            f"with {penalty} penalty{each}, on {inputs}."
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
    if recipe.head.penalty and recipe.head.quadratic_share:
        return (
            "Each head was a ridge regression on the mean features and their mean squared "
            "distances from the usual ones."
        )
    training = recipe.training
    changes = [_AUGMENTATIONS[name].format(limit) for name, limit in training.augment if limit]
    if recipe.head.penalty:
        text = (
            "Each image classifier was a class-balanced logistic regression with a ridge penalty, "
            "fitted to each patient's mean features."
        )
        if recipe.head.site_penalty:
            text += (
                " Where the training patients came from several sites, differences in its score "
                "between the sites, within each class, were penalised."
            )
        if changes and recipe.head.augmented_copy and not recipe.network.precomputed:
            text += f" Each training image also counted once after random {_listed(changes)}."
        return text
    bag = training.bag_size
    images = math.ceil(training.images_per_patient / bag) * bag
    loss = "class-balanced cross-entropy"
    if training.balance_by or training.balance == "batches":
        within = f" in each level of {training.balance_by}" if training.balance_by else ""
        loss = f"cross-entropy, drawing each class{within} equally often,"
    momentum = f", momentum {training.momentum:g}" if training.optimizer == "sgd" else ""
    falling = " with cosine decay" if training.schedule == "cosine" else ""
    text = (
        f"Training minimised the {loss} for {training.epochs} epoch{'s' * (training.epochs > 1)}, "
        f"each of {images} images per patient, in batches of up to "
        f"{training.batch_size // bag * bag} images. The optimiser was "
        f"{_OPTIMIZERS[training.optimizer]} (learning rate {training.learning_rate:g}{falling}"
        f"{momentum}, weight decay {training.weight_decay:g}), and the random seed was "
        f"{recipe.seed}. The weights of the last epoch were used, without early stopping."
    )
    if changes and not recipe.network.frozen:
        text += f" Training images were augmented by random {_listed(changes)}."
    return text
