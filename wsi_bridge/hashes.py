"""Hashes that recognise a slide or a patient that a model or a tumour finder was trained on."""

import hashlib
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from wsi_bridge.barcodes import barcode_in
from wsi_bridge.finding import SLIDE_SUFFIXES
from wsi_bridge.slide import Slide

HASH_PX = 256


def pixel_hash(slide: Slide) -> str:
    """Return a hash that is equal for copies of a slide, whatever the recipe and the outlines."""
    return hashlib.sha256(slide.thumbnail(HASH_PX).tobytes()).hexdigest()[:20]


def name_hashes(names: Iterable[str]) -> set[str]:
    """Hash names of slides or patients, without regard to letter case or a slide file's ending.

    A name is short enough to be guessed, so the hash is a slow one.
    """
    endings = "|".join(map(re.escape, [".ome", *sorted(SLIDE_SUFFIXES)]))
    stems = {re.sub(f"({endings})+$", "", name.casefold()) for name in names} - {""}
    encoded = (stem.encode(errors="surrogateescape") for stem in stems)
    return {hashlib.scrypt(b, salt=b"mmrnet", n=2**14, r=8, p=1, dklen=10).hex() for b in encoded}


def exported_from(tile_name: str) -> str:
    """Return the slide in the name of a tile from QuPath's exporter, or "" for another name."""
    exported = re.match(r"(.+) \[.*x=\d+,y=\d+", tile_name)
    return exported[1] if exported else ""


def names_of(slides: Sequence[Path], tiles: Sequence[Path]) -> set[str]:
    """Return what a finder's training data may have called these slides, tiles or their patient."""
    names = {slide.name for slide in slides}
    patients = {barcode_in(f"{slide.name} {slide.parent.name}").patient_id for slide in slides}
    for tile in tiles:
        names |= {tile.parent.name, exported_from(tile.name)}
        patients.add(barcode_in(f"{tile.name} {tile.parent.name}").patient_id)
    return names | patients
