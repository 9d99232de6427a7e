"""For a model of the tumour: train a fit's locator, then read its patients in every way."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

from mmrnet.codes import Message
from mmrnet.errors import ImageError
from mmrnet.execution import READING, Lost, Pool
from mmrnet.model.cases import MARKS, Mark
from mmrnet.model.modality import CaseFinder
from mmrnet.progress import Progress
from mmrnet.tables import CohortRow, Fit
from mmrnet.training.cache import CachedCase, preprocess_once
from mmrnet.training.readings import Localising, Located, Readings
from mmrnet.workflows.preprocessing import FINDING_LIMIT_S, PreprocessedCohort, case_of, lost_reason

_Ways = Mapping[Mark, CachedCase | Message]


def locate(
    finder: CaseFinder,
    preprocessor: Localising,
    surveyed: PreprocessedCohort,
    fit: Fit,
    *,
    folder: Path,
    pool: Pool,
    progress: Progress,
) -> Readings:
    """Return the readings of a fit's patients, none made by a locator that was trained on them."""
    surveys = {patient: surveyed.images[patient] for patient in fit.development.tolist()}
    located = preprocessor.learn(surveys, folder, pool, progress)
    patients = sorted([*surveys, *(one for part in fit.test.values() for one in part.tolist())])
    return read_tumours(finder, located, surveyed, patients, pool=pool, progress=progress)


def read_tumours(
    finder: CaseFinder,
    located: Located,
    surveyed: PreprocessedCohort,
    patients: Sequence[int],
    *,
    pool: Pool,
    progress: Progress,
) -> Readings:
    """Read each of these patients with their own marks, and in every less exact way."""
    rows = [(patient, row) for patient in patients for row in surveyed.rows[patient]]
    tasks = [(located.out_of_fold.get(patient, located.preprocessor), row) for patient, row in rows]
    limit_s = surveyed.time_limit_s or FINDING_LIMIT_S
    outcomes = pool.isolated(partial(_read, finder), tasks, READING, limit_s=lambda _: limit_s)
    ways: dict[int, list[_Ways]] = {patient: [] for patient in patients}
    for done, ((patient, row), (_, outcome)) in enumerate(zip(rows, outcomes, strict=True), 1):
        if isinstance(outcome, Lost):
            outcome = dict.fromkeys(MARKS, lost_reason(row, outcome))
        ways[patient].append(outcome)
        progress("Reading tumours", done, len(rows))

    images, owners, refusals = [], [], dict[tuple[int, Mark | None], Message]()
    for patient, own in ways.items():
        # A reading has those of a patient's studies that can be read in that way.
        marks = [mark for mark in MARKS if any(mark in one for one in own)]
        for mark in marks:
            found = [one[mark] for one in own if mark in one]
            if cases := [one for one in found if isinstance(one, CachedCase)]:
                images.append(cases)
                owners.append(patient)
            elif isinstance(found[0], Message):
                keys = [(patient, mark), *[(patient, None)] * (mark == marks[0])]
                refusals |= dict.fromkeys(keys, found[0])
    return Readings(
        preprocessor=located.preprocessor, images=images, patients=owners, refusals=refusals
    )


def _read(finder: CaseFinder, task: tuple[Localising, CohortRow]) -> _Ways:
    preprocessor, row = task
    case = case_of(finder, row)
    read, ways = preprocessor.reader(case), dict[Mark, CachedCase | Message]()
    for mark in preprocessor.marks(case):
        try:
            ways[mark] = preprocess_once(preprocessor, case, mark, partial(read, mark))
        except ImageError as error:
            ways[mark] = error.reason
    return ways
