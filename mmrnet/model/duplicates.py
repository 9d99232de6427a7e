"""Recognising one study in cases whose pixels differ, such as two phases or reconstructions."""

import logging
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from pydantic import BaseModel

log = logging.getLogger(__name__)

HASH_BITS = 256
MIN_EQUAL_BITS = 0.72  # Of all in the slabs that two cases share. Chance gives a half.
MIN_SHARED_SLABS = 2
# No study is filed under more ids than this. What more have in common is an anonymiser's constant
# UID, or the template of a synthetic cohort.
MAX_IDS = 6
_CASES_AT_ONCE = 512


class StudySignature(BaseModel, frozen=True, extra="forbid"):
    """Hashes of a study's UIDs, and a similarity hash of each slab of its anatomy."""

    uids: tuple[str, ...] = ()
    slabs: dict[int, str] = {}


def same_study(cases: Sequence[tuple[int, StudySignature]]) -> dict[int, set[int]]:
    """Given each case's owner and signature, return for each owner those who share a study."""
    by_uid = defaultdict(set)
    for owner, signature in cases:
        for uid in signature.uids:
            by_uid[uid].add(owner)
    others: dict[int, set[int]] = defaultdict(set)
    groups = [(owner, by_uid[uid]) for owner, signature in cases for uid in signature.uids]
    alike = _alike([signature for _, signature in cases])
    groups += [(cases[one][0], {cases[n][0] for n in found}) for one, found in enumerate(alike)]
    for owner, group in groups:
        if len(group) <= MAX_IDS:
            others[owner] |= group - {owner}
    if crowded := {owner for owner, group in groups if len(group) > MAX_IDS}:
        log.warning(
            "%d patients share a UID or their anatomy with %d or more others. They count as "
            "separate patients, as in an anonymised or synthetic cohort. Check that they are.",
            len(crowded),
            MAX_IDS,
        )
    return others


def _alike(signatures: Sequence[StudySignature]) -> list[np.ndarray]:
    """Return, for each signature, the indices of those with the same anatomy."""
    members = defaultdict(list)
    for index, signature in enumerate(signatures):
        for slab in signature.slabs:
            members[slab].append(index)
    bits = {
        slab: np.array([_bits(signatures[index].slabs[slab]) for index in indices])
        for slab, indices in members.items()
    }
    found: list[np.ndarray] = []
    for start in range(0, len(signatures) if members else 0, _CASES_AT_ONCE):
        shape = (min(_CASES_AT_ONCE, len(signatures) - start), len(signatures))
        agreement, shared = np.zeros(shape, np.float32), np.zeros(shape, np.int16)
        for slab, indices in members.items():
            rows = np.subtract(indices, start)
            is_here = (rows >= 0) & (rows < shape[0])
            signs, pairs = bits[slab].astype(np.float32), np.ix_(rows[is_here], rows + start)
            agreement[pairs] += signs[is_here] @ signs.T / HASH_BITS
            shared[pairs] += 1
        is_alike = (shared >= MIN_SHARED_SLABS) & (agreement >= (2 * MIN_EQUAL_BITS - 1) * shared)
        found += map(np.flatnonzero, is_alike)
    return found


def _bits(hexadecimal: str) -> np.ndarray:
    """Return a hash's bits as -1 and 1."""
    return 2 * np.unpackbits(np.frombuffer(bytes.fromhex(hexadecimal), np.uint8)).view(np.int8) - 1
