"""Decide which patients fit the networks, which are held out, and which are tested."""

import datetime
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from operator import not_
from typing import Self

import numpy as np
from pydantic import BaseModel, Field, field_validator, model_validator

from mmrnet.errors import TableError
from mmrnet.storage import digest
from mmrnet.tables.cohorts.cohort import TRAIN, Patient
from mmrnet.tables.cohorts.labels import Classes
from mmrnet.tables.cohorts.rows import site_key
from mmrnet.tables.messages import listed

MIN_FIT = 2
"""Patients of each class that every network is fitted on."""
MIN_HELD_OUT = 3
"""Patients of each class that are held out, over all folds."""
MAX_REPEATS = 100
CROSS_VALIDATION = "cross-validation"
FINAL = "final"


class SplitConfig(BaseModel, frozen=True, extra="forbid"):
    """The `split` section of a recipe.

    Attributes
    ----------
    folds
        1 holds `held_out_fraction` of the development patients out; k holds each out once.
    test_fraction
        The share set aside as the cohort `test` where nothing else names test patients.
    test_from
        Patients on or after this date are the cohort `internal`.
    external_sites
        Patients of these sites are the cohort `external`.
    outer_folds
        Repeat the whole fit this many times, so that each development patient is tested once.
    group_by_site
        Keep each site within one outer fold.
    repeats
        Make the outer cross-validation this many times, each time with other folds.
    learning_curve
        Also train on smaller shares of the development patients, to show what more would bring.
    """

    folds: int = Field(default=1, ge=1)
    held_out_fraction: float = Field(default=0.2, gt=0, lt=1)
    test_fraction: float = Field(default=0.2, gt=0, lt=1)
    test_from: datetime.date | None = None
    external_sites: list[str] = []
    outer_folds: int | None = Field(default=None, ge=2)
    group_by_site: bool = False
    repeats: int = Field(default=1, ge=1, le=MAX_REPEATS, exclude_if=lambda count: count == 1)
    learning_curve: bool = Field(default=False, exclude_if=not_)

    @field_validator("external_sites", mode="before")
    @classmethod
    def _as_names(cls, value: object) -> object:
        sites = [value] if isinstance(value, str | int) else value
        return [str(site) for site in sites] if isinstance(sites, list | tuple) else sites

    @field_validator("test_from", mode="before")
    @classmethod
    def _not_a_timestamp(cls, value: object) -> object:
        if isinstance(value, int | float) or (isinstance(value, str) and value.isdigit()):
            raise ValueError("write the date as YYYY-MM-DD")
        return value

    @model_validator(mode="after")
    def _outer_folds_suit_the_rest(self) -> Self:
        if self.group_by_site and not self.outer_folds:
            raise ValueError("group_by_site applies to outer folds: set outer_folds too")
        if self.repeats > 1 and not self.outer_folds:
            raise ValueError("repeats applies to outer folds: set outer_folds too")
        if self.repeats > 1 and self.group_by_site:
            raise ValueError("folds grouped by site are the same in each repeat: set repeats=1")
        return self


@dataclass(frozen=True, kw_only=True)
class Fold:
    """Indices of the patients that one network is fitted on, and of those that it then scores."""

    fit: np.ndarray
    held_out: np.ndarray


@dataclass(frozen=True, kw_only=True)
class Fit:
    """One whole fit, and by cohort the indices of patients who have no influence on it."""

    folds: tuple[Fold, ...]
    test: Mapping[str, np.ndarray]

    @property
    def development(self) -> np.ndarray:
        return np.concatenate([self.folds[0].fit, self.folds[0].held_out])


@dataclass(frozen=True, kw_only=True)
class SplitPlan:
    """The fit that is shipped, any outer cross-validation, and a description for the methods.

    `repeats` has the outer folds of the second repeat, the third, and so on.
    """

    final: Fit
    outer: tuple[Fit, ...]
    repeats: tuple[tuple[Fit, ...], ...] = ()
    description: str

    @property
    def fits(self) -> dict[str, Fit]:
        """Every fit, by the name of its column in `splits.csv`."""
        return {FINAL: self.final} | {
            fit_name(repeat, fold): fit
            for repeat, fits in enumerate((self.outer, *self.repeats), 1)
            for fold, fit in enumerate(fits, 1)
        }

    @property
    def tests(self) -> list[tuple[str, str, int]]:
        """The fit, the cohort and the index of every test patient, without the later repeats."""
        return [
            (name, split, index)
            for name, fit in list(self.fits.items())[: 1 + len(self.outer)]
            for split, indices in fit.test.items()
            for index in indices.tolist()
        ]


def fit_name(repeat: int, fold: int) -> str:
    """Return the name of an outer fold's fit. Both numbers start at 1."""
    return f"repeat-{repeat}-" * (repeat > 1) + f"outer-{fold}"


def plan_splits(
    patients: Sequence[Patient],
    config: SplitConfig,
    *,
    seed: int,
    classes: Classes | None = None,
    untestable: Collection[int] = (),
) -> SplitPlan:
    """Split by patient. Indices refer to `patients`, whose order has no effect on the result.

    `classes` only names the classes in messages. The `untestable` patients have already shaped a
    part of the model, so they may be trained on and are in no test part.

    Raises
    ------
    TableError
        If the table and the config disagree, a date or site that the split needs is missing, or
        a class has too few patients.
    """
    identities = [patient.key for patient in patients]
    if len(set(identities)) < len(patients):
        raise ValueError("a patient occurs twice")
    # Every part below keeps this order, so taking the first few of a class is a random draw.
    # Ordering by hash means that adding or losing a patient leaves the others where they were.
    everyone = np.argsort([digest([seed, identity]) for identity in identities])
    barred = everyone[np.isin(everyone, list(untestable))]
    everyone = np.concatenate([_without(everyone, barred), barred])
    splitter = _Splitter(
        np.array([patient.label for patient in patients], dtype=int),
        config,
        classes or Classes("negative", "positive"),
    )

    parts, rule = given_parts(patients, config)
    names = np.array(parts, dtype=object)[everyone]
    development = everyone[names == TRAIN]
    test = {name: everyone[names == name] for name in sorted(set(parts) - {TRAIN})}
    is_random = not rule and not config.outer_folds
    if is_random:
        development, test["test"] = splitter.set_test_aside(development)
        rule = "at random, stratified by label,"
    if test and barred.size:
        if is_random:
            development = np.concatenate([development, np.intersect1d(test["test"], barred)])
        test = {name: new for name, part in test.items() if (new := _without(part, barred)).size}
    final = Fit(folds=splitter.folds(development, "the training part"), test=test)

    def outer_fits(order: np.ndarray) -> tuple[Fit, ...]:
        return tuple(
            Fit(
                folds=splitter.folds(_without(order, tested), f"outer fold {number}"),
                test={CROSS_VALIDATION: _without(tested, barred)},
            )
            for number, tested in enumerate(splitter.outer_parts(order, patients), start=1)
        )

    def shuffled(repeat: int) -> np.ndarray:
        draws = [digest([seed, identities[index], repeat]) for index in development]
        return development[np.lexsort((np.array(draws), np.isin(development, barred)))]

    outer = outer_fits(development)
    repeats = tuple(outer_fits(shuffled(repeat)) for repeat in range(2, config.repeats + 1))
    description = _describe(final, len(development), rule, config)
    if barred.size:
        description += f" The {barred.size} patient(s) used for the tumour finder were not tested."
    return SplitPlan(final=final, outer=outer, repeats=repeats, description=description)


def given_parts(patients: Sequence[Patient], config: SplitConfig) -> tuple[list[str], str]:
    """Name each patient's part from the table, date and site, and say by which rule, if any."""
    if any(patient.split for patient in patients):
        return _parts_from_table(patients, config), "as specified in advance"
    parts, rules = [TRAIN] * len(patients), []
    if config.external_sites or config.group_by_site:
        _require("site", [patient.id for patient in patients if not patient.site])
    if config.external_sites:
        sites = {site_key(patient.site): patient.site for patient in patients}
        if absent := [site for site in config.external_sites if site_key(site) not in sites]:
            raise TableError(
                f"No patient is from {listed(absent)}. "
                f"Choose the external sites from {listed(sorted(sites.values()))}."
            )
        external = set(map(site_key, config.external_sites))
        parts = ["external" if site_key(one.site) in external else TRAIN for one in patients]
        rules.append(f"by site (external: {', '.join(config.external_sites)})")
    if config.test_from:
        local = {index: patients[index] for index, part in enumerate(parts) if part == TRAIN}
        _require("date", [patient.id for patient in local.values() if not patient.date])
        dates = {index: patient.date for index, patient in local.items() if patient.date}
        if dates and not min(dates.values()) < config.test_from <= max(dates.values()):
            raise TableError(
                f"Testing starts on {config.test_from}, but the patients' dates run from "
                f"{min(dates.values())} to {max(dates.values())}. Choose a date between them."
            )
        for index, date in dates.items():
            parts[index] = "internal" if date >= config.test_from else TRAIN
        rules.append(f"by date (internal: from {config.test_from})")
    return parts, " and ".join(rules)


def _parts_from_table(patients: Sequence[Patient], config: SplitConfig) -> list[str]:
    _require("split", [patient.id for patient in patients if not patient.split])
    if config.test_from or config.external_sites:
        setting = "test_from" if config.test_from else "external_sites"
        raise TableError(
            f"The table's 'split' column and split.{setting} both choose the test patients. "
            "Remove one of them."
        )
    if config.group_by_site:
        _require("site", [one.id for one in patients if one.split == TRAIN and not one.site])
    parts = [str(patient.split) for patient in patients]
    if TRAIN not in parts:
        raise TableError(
            f"The 'split' column holds {listed(sorted(set(parts)))} but not 'train'. "
            "Write 'train' for the patients to train on."
        )
    if config.outer_folds and CROSS_VALIDATION in parts:
        raise TableError(
            f"The split {CROSS_VALIDATION!r} is the name of the outer folds' cohort. Rename it."
        )
    return parts


def _require(column: str, lacking: list[str]) -> None:
    if lacking:
        raise TableError(
            f"The split needs each patient's {column}, and there is none for "
            f"{listed(sorted(lacking))}. Fill in the table's {column!r} column."
        )


def _without(indices: np.ndarray, removed: np.ndarray) -> np.ndarray:
    return indices[~np.isin(indices, removed)]


@dataclass(frozen=True)
class _Splitter:
    """Stratified cuts of indices that are already shuffled."""

    labels: np.ndarray
    config: SplitConfig
    classes: Classes

    def by_class(self, indices: np.ndarray) -> list[np.ndarray]:
        return [indices[self.labels[indices] == label] for label in (0, 1)]

    def deal(self, indices: np.ndarray, parts: int) -> list[np.ndarray]:
        ordered = np.concatenate(self.by_class(indices))
        return [ordered[start::parts] for start in range(parts)]

    @property
    def minimum(self) -> int:
        """The fewest development patients of a class that the folds can be made from."""
        folds = self.config.folds
        if folds == 1:
            return MIN_FIT + MIN_HELD_OUT
        return next(
            n for n in count(max(folds, MIN_HELD_OUT)) if n * (folds - 1) >= MIN_FIT * folds
        )

    def check(self, indices: np.ndarray, needed: int, where: str) -> None:
        names = (self.classes.negative, self.classes.positive)
        for name, members in zip(names, self.by_class(indices), strict=True):
            if len(members) < needed:
                fewer_folds = ", lower split.folds" if self.config.folds > MIN_HELD_OUT else ""
                raise TableError(
                    f"Too few {name} patients: {where} has {len(members)}, and at least {needed} "
                    f"of each class are needed ({MIN_FIT} to fit on, {MIN_HELD_OUT} to hold out "
                    f"and one in every fold or test part). Add patients{fewer_folds} or keep "
                    "fewer for testing."
                )

    def set_test_aside(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        def tested(n: int) -> int:
            return max(1, round(n * self.config.test_fraction))

        self.check(indices, next(n for n in count() if n - tested(n) >= self.minimum), "the cohort")
        test = np.concatenate([one[: tested(len(one))] for one in self.by_class(indices)])
        return _without(indices, test), test

    def folds(self, indices: np.ndarray, where: str) -> tuple[Fold, ...]:
        def held_out(n: int) -> int:
            return min(max(MIN_HELD_OUT, round(n * self.config.held_out_fraction)), n - MIN_FIT)

        self.check(indices, self.minimum, where)
        if self.config.folds == 1:
            parts = [np.concatenate([one[: held_out(len(one))] for one in self.by_class(indices)])]
        else:
            parts = self.deal(indices, self.config.folds)
        return tuple(Fold(fit=_without(indices, part), held_out=part) for part in parts)

    def outer_parts(self, indices: np.ndarray, patients: Sequence[Patient]) -> list[np.ndarray]:
        wanted = self.config.outer_folds
        if wanted is None:
            return []
        sites = [patients[index].site for index in indices]
        unit = "sites" if self.config.group_by_site else "patients"
        available = len(set(sites)) if self.config.group_by_site else len(indices)
        if available < wanted:
            raise TableError(
                f"split.outer_folds is {wanted}, but the training part has {available} {unit}. "
                f"Lower it, or add {unit}."
            )
        if not self.config.group_by_site:
            return self.deal(indices, wanted)
        return [indices[np.isin(sites, part)] for part in self.site_parts(indices, sites, wanted)]

    def site_parts(self, indices: np.ndarray, sites: list[str], parts: int) -> list[list[str]]:
        """Give each site, largest first, to the part that has least of what the site brings.

        scikit-learn's StratifiedGroupKFold can leave a fold empty; here an empty part always wins.
        """
        labels = self.labels[indices]
        shares = {site: np.zeros(2) for site in sites}
        totals = np.bincount(labels)
        for site, label in zip(sites, labels, strict=True):
            shares[site][label] += 1 / totals[label]
        loads = np.zeros((parts, 2))
        members: list[list[str]] = [[] for _ in range(parts)]
        for site in sorted(shares, key=lambda one: -shares[one].sum()):
            part = np.lexsort((loads.sum(axis=1), loads @ shares[site]))[0]
            loads[part] += shares[site]
            members[part].append(site)
        return members


def _describe(final: Fit, developing: int, rule: str, config: SplitConfig) -> str:
    if final.test:
        cohorts = ", ".join(f"{name} (n = {len(part)})" for name, part in final.test.items())
        text = (
            f"Patients were divided {rule} into the cohorts development (n = {developing}) and "
            f"{cohorts}. "
        )
    else:
        text = f"All {developing} patients were used for development. "
    if config.folds == 1:
        text += f"Of the development patients, {len(final.folds[0].held_out)} were held out "
    else:
        text += f"In {config.folds} inner folds, each development patient was held out once "
    text += (
        "from network training, stratified by label, to fit the fusion, calibration and cut-off."
    )
    if config.outer_folds:
        how = "grouped by site" if config.group_by_site else "stratified by label"
        text += (
            f" Performance was estimated by nested cross-validation with {config.outer_folds} "
            f"outer folds, {how}. Every step of model development was repeated in each outer fold, "
            "so that each development patient was tested once."
        )
    if config.repeats > 1:
        text += f" The cross-validation was run {config.repeats} times, with new random folds."
    if config.learning_curve:
        text += (
            " For the learning curve, the classifiers were retrained on nested, stratified subsets "
            "of their training patients, and assessed in the held-out development patients."
        )
    return text
