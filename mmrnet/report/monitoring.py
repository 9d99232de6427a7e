"""What the report on a model in service holds: volume, drift and prospective accuracy."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from mmrnet.codes import Caution
from mmrnet.report import prose, tables, trends
from mmrnet.report.canvas import house_style
from mmrnet.report.cells import Cell, Number, Table, p_value, percent
from mmrnet.report.sections import Part, Picture, roc_picture
from mmrnet.report.tables import Metrics
from mmrnet.report.writing import publish
from mmrnet.stats.audit import finding
from mmrnet.stats.drift import MIN_DISTANCE, SIGNIFICANT
from mmrnet.tables import Predictions

_TITLE = "Monitoring of the results"
_VALUES_LISTED = 20
_METHODS = (
    "Each study counts once for each model, with its latest result, in the month of its study "
    "date. Without a study date, it counts in the month of its result. Intervals are Wilson's 95% "
    "intervals. A month's probabilities are compared with the held-out patients' by the "
    "Kolmogorov-Smirnov test, with Holm's correction over the months. They are said to have "
    f"drifted if the distance is at least {MIN_DISTANCE} and Holm's p is under {SIGNIFICANT}. "
    "Drift may come from other patients as well as from other images, and does not by itself show "
    "that the calls are wrong."
)
_ACCURACY_METHODS = (
    "Each patient counts once, with their earliest study within the model's domain. If the table "
    "gives accession numbers, only those studies count. Patients with a study that the model was "
    "made from are left out. A retracted result counts, so that withdrawing wrong calls cannot "
    "flatter the model. The cut-offs are those that the model had when it gave each result. "
    "The figures are prospective only if the pathology results had no part in choosing the model, "
    "and they are biased if the model's call decided who was tested."
)


@house_style()
def render_monitoring(
    models: Mapping[str, Metrics],
    predictions: Mapping[str, Predictions],
    folder: Path,
    *,
    overwrite: bool,
) -> None:
    """Write the files that `render` does, given each model's figures and labelled patients."""
    metrics: dict[str, Any] = {
        "models": models,
        "summary": [line for id_, one in models.items() for line in _summary(id_, one)]
        or ["This folder holds no results yet."],
        "audit": [alarm for id_, one in models.items() for alarm in _findings(id_, one)],
        "warnings": [f"Model {id_}: {w}" for id_, one in models.items() for w in one["warnings"]],
        "exclusions": {},
        "notes": [],
    }
    content: dict[str, list[Part]] = {}
    for number, (id_, model) in enumerate(models.items(), 1):
        own = {"volume": _volume(model), "drift": _drift(model)}
        if id_ in predictions:
            own["prospective accuracy"] = _accuracy(predictions[id_], model)
        for subject, parts in own.items():
            content[f"Model {id_}: {subject}"] = [_numbered(one, number) for one in parts]
    content["Methods"] = [_METHODS * bool(models), _ACCURACY_METHODS * bool(predictions)]
    sheet = _models(models)
    publish(metrics, content, folder, title=_TITLE, kind="models", sheet=sheet, overwrite=overwrite)


def _numbered(part: Part, number: int) -> Part:
    return part if isinstance(part, str) else replace(part, name=f"{part.name}-{number}")


def _models(models: Mapping[str, Metrics]) -> Table:
    rows: list[list[Cell]] = [
        [number, id_, one["target"], one["all"]["studies"]]
        for number, (id_, one) in enumerate(models.items(), 1)
    ]
    caption = "The model that the number in a sheet's name stands for"
    return Table("Models", caption, ["Number", "Model", "Target", "Studies"], rows)


def _summary(id_: str, model: Metrics) -> Iterator[str]:
    total, first, last = model["all"], min(model["months"]), max(model["months"])
    target = f" ({model['target']} status)" if model["target"] else ""
    studies = f"{total['studies']:,} " + ("study" if total["studies"] == 1 else "studies")
    when = f"of {first}" if first == last else f"from {first} to {last}"
    yield (
        f"Model {id_}{target} was given {studies} {when}. It refused "
        f"{total['refused']['count']:,} and found {total['out_of_domain']['count']:,} to be out "
        "of its domain."
    )
    if model["accuracy"]:
        yield from prose.summary(model["accuracy"])
        for cohort in model["accuracy"]["cohorts"].values():
            if (double := cohort["double_threshold"])["bands"]:
                yield (
                    "Its calls were made with a double threshold, and not with that cut-off. It "
                    f"decided {percent(double['decided'])} of the patients, among whom sensitivity "
                    f"is {percent(double['sensitivity'])} and specificity "
                    f"{percent(double['specificity'])}."
                )
    if model["exclusions"]:
        counts = ", ".join(f"{count:,} ({why})" for why, count in model["exclusions"].items())
        yield f"Patients left out of the accuracy: {counts}."
    if model["no_accuracy"]:
        yield f"There is no accuracy for this model. {model['no_accuracy']}"


def _findings(id_: str, model: Metrics) -> Iterator[dict[str, Any]]:
    if drifted := [name for name, one in model["months"].items() if one["scores"]["drifted"]]:
        message = (
            f"The probabilities of model {id_} have drifted from those of its held-out patients in "
            f"{len(drifted)} month(s), last in {drifted[-1]}."
        )
        yield finding("scores", True, message)
    new = model["all"]["acquisition"]["scanner"]["new"]
    if new and new["count"]:
        message = (
            f"Model {id_} was given {new['count']:,} of its studies ({percent(new).main}) from "
            "scanners that its development cohort lacks."
        )
        yield finding("scanners", True, message)


def _periods(model: Metrics) -> Mapping[str, Metrics]:
    return model["months"] | {"All": model["all"]}


def _volume(model: Metrics) -> Sequence[Part]:
    rows: list[list[Cell]] = [
        [
            *(name, one["studies"], one["refused"]["count"], percent(one["refused"])),
            *(one["out_of_domain"]["count"], percent(one["out_of_domain"])),
        ]
        for name, one in _periods(model).items()
    ]
    headers = ["Month", "Studies", "Refused", "Share refused", "Out of domain"]
    note = (
        "The refused include those that were set aside; 'mmrnet status' gives each reason. The "
        "share out of domain is of the studies that were not refused."
    )
    if undated := model["undated"]:
        note += f" {undated:,} without a study date count in the month of their result."
    return [
        Picture("volume", "The studies of each month.", trends.volume(model)),
        Table("Volume", "Studies by month", [*headers, "Share out of domain"], rows, note),
    ]


def _drift(model: Metrics) -> Sequence[Part]:
    development = model["development"]
    has_scores = development["scores"]["median"] is not None
    facts = {"scores": has_scores, "scanners": development["acquisition"]["scanner"]}
    lacking = " or ".join(name for name, known in facts.items() if not known)
    caption = (
        "The median and the quartiles of each month's probabilities, and any scanners that are "
        "known. A new scanner is one that the development cohort lacks."
    )
    return [
        f"This folder has no record of the development cohort's {lacking}, so those cannot be "
        "compared with it." * bool(lacking),
        Picture("drift", caption, trends.drift(model)),
        _scores(model),
        _scanners(model),
        _acquisition(model),
    ]


def _scores(model: Metrics) -> Table:
    def spread(scores: Metrics) -> list[Cell]:
        return [scores["n"], Number(scores["median"], scores["q1"], scores["q3"])]

    rows: list[list[Cell]] = [
        [
            *(name, *spread(scores), percent(one["called_positive"]), Number(scores["distance"])),
            p_value(scores["p_holm"]),
            None if scores["distance"] is None else "yes" if scores["drifted"] else "no",
        ]
        for name, one in model["months"].items()
        if (scores := one["scores"])["n"]
    ]
    if rows and (held_out := model["development"]["scores"])["median"] is not None:
        rows.insert(0, ["Held out", *spread(held_out), None, None, None, None])
    headers = ["Month", "Studies", "Median (quartiles)", f"Called {model['positive']}"]
    note = (
        "Only studies within the model's domain count, and the share called is of those with a "
        "call. The distance from the held-out patients runs from 0 (alike) to 1 (no overlap)."
    )
    headers += ["Distance", "Holm's p", "Drifted"]
    return Table("Scores", "Probabilities by month", headers, rows, note)


def _scanners(model: Metrics) -> Table:
    rows: list[list[Cell]] = []
    for name, one in _periods(model).items():
        if (mix := one["acquisition"]["scanner"])["new"]:
            shift = Number(mix["shift"], style="percent")
            rows.append([name, sum(mix["counts"].values()), percent(mix["new"]), shift])
    headers = ["Month", "Studies with a known scanner", "From new scanners", "Shift in the mix"]
    note = (
        "The shift is the share of the studies that would have had to come from other scanners to "
        "match the development cohort. It is large by chance in a month with few studies."
    )
    return Table("Scanners", "Scanners by month", headers, rows, note)


def _acquisition(model: Metrics) -> Table:
    rows: list[list[Cell]] = []
    for fact, mix in model["all"]["acquisition"].items():
        counts, known = mix["counts"], model["development"]["acquisition"][fact]
        months = {name: one["acquisition"][fact]["counts"] for name, one in model["months"].items()}
        for value in list(counts | known)[: _VALUES_LISTED * bool(counts)]:
            shares = (
                own.get(value, 0) / sum(own.values()) if own else None for own in (known, counts)
            )
            first = next((name for name in months if value in months[name]), None)
            rows.append(
                [fact.capitalize(), value, *(Number(s, style="percent") for s in shares), first]
            )
    headers = ["Fact", "Value", "Development cohort", "This folder", "First month"]
    note = f"Shares are of the studies with a value. Each fact lists up to {_VALUES_LISTED}."
    return Table("Acquisition", "How the studies were acquired", headers, rows, note)


def _accuracy(predictions: Predictions, model: Metrics) -> Sequence[Part]:
    metrics = model["accuracy"]
    calls = tables.calls(metrics)
    # Its last column counts patients without a score, who are not among these.
    calls = replace(
        calls,
        headers=calls.headers[:-1],
        rows=[row[:-1] for row in calls.rows],
        note="The summary counts the patients whose studies were refused or out of domain.",
    )
    return [
        " ".join(metrics["notes"]),
        roc_picture(predictions, metrics),
        tables.accuracy(metrics),
        "" if Caution.NO_SIGNAL in model["warning_codes"] else calls,
        tables.double_threshold(metrics),
        tables.calibration(metrics),
    ]
