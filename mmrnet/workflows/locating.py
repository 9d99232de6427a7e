"""For a model of the tumour: train a fit's locator, then read its patients in every way."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

from mmrnet.codes import Message
from mmrnet.errors import ImageError, RunError
from mmrnet.execution import READING, Lost, Pool
from mmrnet.model.cases import MARKS, Mark
from mmrnet.model.modality import CaseFinder
from mmrnet.progress import Progress
from mmrnet.tables import CohortRow, Fit
from mmrnet.training.cache import CachedCase, preprocess_once
from mmrnet.training.readings import Localising, Located, Readings
from mmrnet.workflows.preprocessing import FINDING_LIMIT_S, PreprocessedCohort, case_of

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
    outcomes = pool.isolated(
        partial(_read, finder), tasks, READING, limit_s=lambda _: FINDING_LIMIT_S
    )
    ways: dict[int, list[_Ways]] = {patient: [] for patient in patients}
    for done, ((patient, row), (_, outcome)) in enumerate(zip(rows, outcomes, strict=True), 1):
        if isinstance(outcome, Lost):
            raise RunError(f"The process that read {row.path} {outcome.what}. Run it again.")
        ways[patient].append(outcome)
        progress("Reading tumours", done, len(rows))

    images, owners, refusals = [], [], dict[tuple[int, Mark | None], Message]()
    for patient, own in ways.items():
        # A patient's studies may be marked differently. The least exact mark names a reading.
        given = max((next(iter(one)) for one in own), key=MARKS.index)
        for mark in [
            mark for mark in MARKS[MARKS.index(given) :] if any(mark in one for one in own)
        ]:
            found = [next(iter(one.values())) if mark == given else one[mark] for one in own]
            if faults := _messages(found):
                keys = [(patient, mark), *[(patient, None)] * (mark == given)]
                refusals |= dict.fromkeys(keys, faults[0])
            else:
                images.append([one for one in found if isinstance(one, CachedCase)])
                owners.append(patient)
    return Readings(
        preprocessor=located.preprocessor, images=images, patients=owners, refusals=refusals
    )


def _messages(outcomes: Sequence[CachedCase | Message]) -> list[Message]:
    return [one for one in outcomes if isinstance(one, Message)]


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
