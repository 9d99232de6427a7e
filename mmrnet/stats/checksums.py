"""One checksum of a whole cohort's images, by which runs on much the same patients are known.

Each of its bits is the majority among that bit of the images' hashes. Cohorts with many images in
common therefore have similar checksums, and yet no image has an entry of its own.
"""

from collections.abc import Iterable

import numpy as np

from mmrnet.storage import digest

# Of the 256 bits. Unrelated cohorts differ in so few less than once in a million.
MAX_DIFFERING_BITS = 88


def images_checksum(hashes: Iterable[str]) -> str:
    """Return 64 hexadecimal digits, or nothing if there are no hashes."""
    digests = sorted({bytes.fromhex(digest(one)) for one in hashes})
    if not digests:
        return ""
    voters = digests if len(digests) % 2 else digests[1:]  # An odd number cannot tie.
    bits = np.array([np.unpackbits(np.frombuffer(one, np.uint8)) for one in voters])
    return np.packbits(bits.mean(axis=0) > 0.5).tobytes().hex()


def are_alike(first: str, second: str) -> bool:
    """Tell whether two checksums show images in common. It takes about 60% of them."""
    return all([first, second]) and (
        (int(first, 16) ^ int(second, 16)).bit_count() <= MAX_DIFFERING_BITS
    )
