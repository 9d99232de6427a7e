"""The report's sentences: the summary, the statistical methods, and what authors must add."""

from collections.abc import Iterator
from importlib.metadata import version
from statistics import fmean

from mmrnet.codes import Caution
from mmrnet.report.cells import Number, Table, cut_off, leading_auc, p_value, percent, quoted_auc
from mmrnet.report.facts import RunFacts
from mmrnet.report.tables import Metrics
from mmrnet.stats.cut_offs import CutOffSource

# Riley and others, and Collins and others, advise this many of each class for a validation.
ENOUGH_OF_A_CLASS = 100
SIGNIFICANT = 0.05

CHECKLIST = Table(
    "Checklist",
    "What TRIPOD+AI and CLAIM ask for",
    ["Topic", "In this report", "For the authors to add"],
    [
        [
            "Participants",
            "Flow, exclusions, characteristics, acquisition",
            "Setting, dates, eligibility, ethics approval",
        ],
        [
            "Reference standard",
            "The mapping of labels",
            "The assay, its timing, and who was blinded",
        ],
        ["Sample size", "Counts, interval widths, patients needed", "Why this many patients"],
        ["Missing data", "Failed cases, missing values", "Why they are missing"],
        [
            "Model",
            "Card and methods, for a model made here",
            "De-identification, and everything tried before this run",
        ],
        [
            "Performance",
            "Discrimination, calibration, net benefit",
            "The intended use, and the thresholds that suit it",
        ],
        ["Fairness", "The subgroups asked for", "Groups that the data cannot show"],
        ["Failures", "The worst errors", "A review of their images"],
        ["Openness", "Software versions", "Registration, funding, access to data and code"],
    ],
)


def title(metrics: Metrics) -> str:
    """Say what is predicted, as far as that is known."""
    classes = metrics["classes"]
    subject = [f"{classes['target']} status"] if classes["target"] else []
    if classes["positive"] != "positive":
        subject.append(f"{classes['positive']} against {classes['negative']}")
    return f"Predicting {': '.join(subject)}" if subject else "Accuracy of the predictions"


def summary(metrics: Metrics, facts: RunFacts | None = None) -> list[str]:
    """Return a plain paragraph for each cohort, and then any that is about the whole run."""
    cohorts, facts = metrics["cohorts"], facts or RunFacts()
    paragraphs = [" ".join(_cohort(name, one, metrics)) for name, one in cohorts.items()]
    if unread := facts.development_without_reading:
        paragraphs.append(
            f"No single tumour was found in {unread:,} development patient(s), so the classifier "
            "could not learn from them. A mask or point would let it."
        )
    areas = [quoted_auc(one) for one in cohorts.values() if not one["note"]]
    is_chance = any((one.low or 0) <= 0.5 <= (one.high or 0) for one in areas)
    if facts.remedy and (is_chance or Caution.NO_SIGNAL in metrics["warning_codes"]):
        paragraphs.append(facts.remedy)
    return paragraphs


def _unaided(locator: Metrics) -> Iterator[str]:
    lost = locator["none_found"]["count"] + locator["several_found"]["count"]
    yield f"Unaided, the locator finds no tumour or several in {lost:,} of {locator['n']:,}."
    if (hits := locator["hit_rate"])["n"]:
        yield f"It hits {hits['count']:,} of the {hits['n']:,} marked tumours."
    if (auc := leading_auc(locator["auc_with_median"])).value is not None:
        counted = ", with refusals counted at the median probability" * bool(locator["no_score"])
        yield f"The unaided AUC is {auc}{counted}."
    if locator["no_call"]:
        yield f"Unaided, {locator['no_call']:,} get no call."


def _cohort(name: str, cohort: Metrics, metrics: Metrics) -> Iterator[str]:
    positive, target = (metrics["classes"][name] for name in ("positive", "target"))
    if target.casefold() not in positive.casefold():
        positive = f"{target} {positive}"
    who = "The table has" if name == "all" else f"The {name} cohort has"
    scored = f"{cohort['n']:,} scored patient" + "s" * (cohort["n"] != 1)
    yield f"{who} {scored}, {cohort['positives']:,} of them {positive}."
    if cohort["refused"]:
        yield f"There is no score for another {cohort['refused']:,}."
    if cohort["apparent"]:
        yield "They were used for training, so these figures are apparent, and overstate accuracy."
    if cohort["note"]:
        yield cohort["note"]
    else:
        auc = quoted_auc(cohort)
        yield f"The AUC is {auc.main} (95% interval {auc.interval})."
        if len(repeats := cohort.get("cross_validation", {}).get("repeats", ())) > 1:
            yield (
                f"That is the mean of {len(repeats)} repeats, which range from "
                f"{Number(min(repeats))} to {Number(max(repeats))}."
            )
        elif folds := cohort["comparison"]["folds"]:
            mean = Number(fmean(areas[metrics["score"]] for areas in folds["auc"].values()))
            yield f"That pools {len(folds['auc'])} folds, whose own AUCs average {mean}."
        if auc.high is not None and auc.high < 0.5:
            yield "That is worse than chance: check which class the score points to."
        elif auc.low is not None and auc.low <= 0.5:
            yield "That cannot be told from chance."
        elif auc.value == 1 and Caution.PHANTOM_MODEL not in metrics["warning_codes"]:
            yield "The classes are perfectly separated, which is rare in patients: look for a leak."
        if len(repeats) > 1:
            yield "The other figures are those of the first repeat."
    yield from _calls(cohort, metrics)
    if "locator" in cohort:
        yield from _unaided(cohort["locator"])


def _calls(cohort: Metrics, metrics: Metrics) -> Iterator[str]:
    figures = [
        f"{figure} is {percent(cohort[figure])}"
        for figure in ("sensitivity", "specificity")
        if cohort[figure]["value"] is not None
    ]
    if Caution.NO_SIGNAL in metrics["warning_codes"]:
        yield "The model makes no call, so no cut-off is shown. More patients are the usual remedy."
        return
    if figures:
        which = "the cut-off of" if len(cohort["thresholds"]) == 1 else "cut-offs from"
        yield f"At {which} {cut_off(cohort['thresholds'])}, {' and '.join(figures)}."
        if cohort["cut_off"]["optimistic"]:
            yield "That cut-off was fitted on these same patients, which is optimistic."
        if uncalled := cohort.get("without_signal"):
            yield f"Those two figures leave out {uncalled:,} patient(s), who have no cut-off."
    if "without_signal" in cohort:
        yield (
            f"For {cohort['without_signal']:,} patient(s), the model has shown no signal with "
            "their kind of mark and their views."
        )
    if undecided := sum(counts["indeterminate"] for counts in cohort["calls"].values()):
        yield f"The model makes no call for {undecided:,}." if figures else "There is no cut-off."
    if inside := cohort["in_domain"]:
        others = "" if inside["note"] else f"; without them the AUC is {leading_auc(inside['auc'])}"
        yield f"These figures include {cohort['out_of_domain']:,} outside its domain{others}."
    for column, test in cohort["heterogeneity"].items():
        if test["p"] is not None and test["p_holm"] < SIGNIFICANT:
            yield f"The AUC differs by {column} (Holm's p: {p_value(test['p_holm'])})."
    if 0 < min(cohort["positives"], cohort["negatives"]) < ENOUGH_OF_A_CLASS:
        yield f"With under {ENOUGH_OF_A_CLASS} patients of a class, the figures are imprecise."


def cut_off_source(metrics: Metrics, facts: RunFacts) -> str:
    """Say where the single cut-off came from."""
    fitted = "The cut-off maximises Youden's index on"
    frozen = "The cut-off is the one that the table of predictions gives."
    if facts.cut_offs_from:
        frozen = f"{fitted} {facts.cut_offs_from}, and was fixed before testing."
    sources = {
        CutOffSource.GIVEN: "The cut-off was given by the user.",
        CutOffSource.TABLE: frozen,
        CutOffSource.DEVELOPMENT: (
            f"{fitted} the training cohort, and was frozen for the other cohorts."
        ),
        CutOffSource.SAME_PATIENTS: (
            f"{fitted} the patients on whom it is judged, which is optimistic."
        ),
    }
    return sources[next(iter(metrics["cohorts"].values()))["cut_off"]["source"]]


def band_source(metrics: Metrics, facts: RunFacts) -> str:
    """Say what the two cut-offs were fitted for, if that is known."""
    source = next(iter(metrics["cohorts"].values()))["double_threshold"]["source"]
    targets = metrics["targets"]
    sentence = "Patients between the two cut-offs would go on to a molecular test."
    if source == CutOffSource.GIVEN or (source == CutOffSource.TABLE and not facts.cut_offs_from):
        return sentence
    each = f", for each level of {targets['by']}" if targets["by"] else ""
    return (
        f"{sentence} The cut-offs were fitted to keep {100 * targets['sensitivity']:g}% of "
        f"positives above the lower and {100 * targets['specificity']:g}% of negatives below the "
        f"upper{each}. Where they would cross, they are one."
    )


def guarantees(metrics: Metrics) -> Iterator[str]:
    """Say what rule-out cut-off each cohort could vouch for."""
    for name, cohort in metrics["cohorts"].items():
        if not (one := cohort["rule_out"]):
            continue
        promise = (
            f"at most {100 * (1 - one['sensitivity']):.3g}% of positives, with "
            f"{100 * one['confidence']:g}% confidence"
        )
        if one["cut_off"] is None:
            yield (
                f"Cohort {name} cannot vouch for a cut-off that misses {promise}: that takes "
                f"{one['positives_needed']} positives, and it has {cohort['positives']}."
            )
        else:
            yield (
                f"For future patients like those of cohort {name}, ruling out scores below "
                f"{cut_off([one['cut_off']])} misses {promise}, if the model is frozen and these "
                f"patients did not influence it. Here it rules out "
                f"{percent(one['negatives_ruled_out']).main} of the negatives."
            )


def statistical_methods(metrics: Metrics, facts: RunFacts) -> str:
    """Describe the analyses that this report holds, and no others."""
    cohorts = metrics["cohorts"].values()
    compared = [one for cohort in cohorts for one in (cohort["comparison"], cohort["views"]) if one]
    sentences = [
        "Statistical analysis. The unit of analysis was the patient. Confidence intervals are 95% "
        "and tests are two-sided. Discrimination was measured by the area under the receiver "
        "operating characteristic curve (AUC), with DeLong's interval or, with few patients or an "
        "AUC near 1, Newcombe's score interval (widened to DeLong's variance where that was "
        "larger). Wilson's interval was used for proportions and, through the Jaccard index, for "
        "the F1 score. Logit intervals were used for average precision and for predictive values "
        "at other prevalences."
    ]
    if any("cross_validation" in one for one in cohorts):
        sentences.append(
            "In cross-validation, the AUC was computed from the out-of-fold predictions of all "
            "patients and averaged over any repeats. Because the folds share training patients, "
            "its score interval used twice DeLong's variance, plus the variance of that average. "
            "Any paired test also used twice DeLong's variance."
        )
    if any(one["thresholds"] for one in cohorts):
        sentences.append(cut_off_source(metrics, facts))
    if any(one["calibration"] for one in cohorts):
        sentences.append(
            "Calibration was assessed by logistic regression on the logit of the probability and "
            "by the Brier score, and clinical use by decision curves."
        )
    if any(one["subgroups"] for one in cohorts):
        sentences.append(
            "AUCs were compared between two levels of a subgroup by DeLong's unpaired test and "
            "between more by Cochran's Q, with Holm's correction over the columns of a cohort."
        )
    if any(one["delong"] for one in compared):
        sentences.append("Scores were compared by DeLong's paired test, with Holm's correction.")
    if any("models" in one or "situations" in one for one in cohorts):
        sentences.append(
            "Parts of the model, and its answers with a mark or views withheld, were compared with "
            "its full answer in the same patients by DeLong's paired test."
        )
    if any("locator" in one for one in cohorts):
        sentences.append("The mean Dice coefficient has Student's interval.")
    if "odds_ratios" in metrics:
        sentences.append("Odds ratios have Wald's intervals and tests.")
    if any(one["folds"] and one["folds"]["lsd"] for one in compared):
        sentences.append("AUCs over folds were compared by Fisher's least significant difference.")
    groups = len(metrics["patients"]["cohorts"])
    if metrics["patients"]["columns"]:
        sentences.append(
            "Continuous characteristics were compared by Student's t test where the Shapiro-Wilk "
            "test found each group normal, and otherwise by the Mann-Whitney test"
            + " (between cohorts, by analysis of variance or Kruskal-Wallis)" * (groups > 2)
            + "."
        )
    if metrics["patients"]["columns"] or groups > 1:
        sentences.append(
            "Categories were compared by Pearson's χ² test or, with an expected count below 5, "
            "Fisher's exact test."
        )
    software = f"mmrnet {version('mmrnet')}, SciPy {version('scipy')}"
    sentences.append(f"The analysis used {software} and statsmodels {version('statsmodels')}.")
    return " ".join(sentences)
