"""Survey the folders that sites have exported, and work out which site each study is from."""

import logging
import os
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from mmrnet.codes import Reason
from mmrnet.errors import ImageError, TableError
from mmrnet.model.cases import Listing
from mmrnet.model.modality import CaseFinder
from mmrnet.progress import Progress
from mmrnet.tables.cohorts.id_columns import site_among
from mmrnet.tables.cohorts.identifiers import StudyIds
from mmrnet.tables.cohorts.rows import site_key
from mmrnet.tables.messages import listed

log = logging.getLogger(__name__)

Folder = Path | str
Folders = Folder | Mapping[str, Folder] | Sequence[Folder | tuple[str, Folder]]


@dataclass(frozen=True)
class Export:
    """An absolute folder, and the name that the user gave its site, or ""."""

    site: str
    folder: Path


@dataclass(frozen=True, kw_only=True)
class ExportedStudy:
    """A study, what may tell whose it is, and its site where the table names none."""

    listing: Listing
    study_ids: StudyIds
    site: str


def exports_of(folders: Folders) -> list[Export]:
    """Accept one folder, a list of folders or (site, folder) pairs, or folders by site."""
    given = [folders] if isinstance(folders, Path | str) else folders
    items = given.items() if isinstance(given, Mapping) else given
    pairs = [item if isinstance(item, tuple) else ("", item) for item in items]
    if not pairs:
        raise ValueError("give at least one folder")
    exports = []
    spellings: dict[str, str] = {}
    for site, folder in pairs:
        # A link may be named after its patient, so it is not resolved.
        path = Path(os.path.abspath(Path(folder).expanduser()))  # noqa: PTH100
        if not path.exists():
            raise ImageError(
                f"{folder} does not exist. Give the folder that holds the images.", Reason.NOT_FOUND
            )
        exports.append(Export(spellings.setdefault(site_key(site), site.strip()), path))
    return list(dict.fromkeys(exports))


def survey(
    exports: Sequence[Export], finder: CaseFinder, sites: Collection[str], progress: Progress
) -> list[ExportedStudy]:
    """List every study. `sites` are those that the table names."""
    for export in exports:
        if sites and export.site and not site_among(export.site, sites):
            raise TableError(
                f"The table's sites are {listed(sorted(sites))}, and {export.site!r} is none of "
                "them. Use the table's name in SITE=FOLDER, or give the folder alone."
            )
    surveyed = [(export, _listings(export, finder, progress)) for export in exports]
    if not any(one.problem is None for _, listings in surveyed for one in listings):
        raise ImageError(f"No study can be used. {surveyed[0][1][0].problem}")

    by_key = {site_key(site): site for site in sites}
    uses = Counter(export.folder.name for export in exports)
    # A shell's `studies/*` gives a folder for each patient, and those are no sites.
    crowded = sum(len({one.patient_id or one.name for one in own}) > 1 for _, own in surveyed)
    are_sites = len(exports) > 1 and (len(exports) == 2 or 3 * crowded >= len(exports))
    found = []
    for export, listings in surveyed:
        name = export.site or (export.folder.name if are_sites else "")
        if not export.site and uses[name] > 1:
            name = str(Path(*export.folder.parts[-2:]))
        own = site_among(export.site, sites) if export.site else ""
        for listing in listings:
            names = (export.folder.name, *Path(listing.name).parts)
            # A numbered subfolder is likelier to be a patient than a site.
            places = [names[0], *(part for part in names[1:2] if not part.isdigit())]
            named = filter(None, (by_key.get(site_key(part)) for part in places))
            study_ids = StudyIds(
                export=name,
                site=own or next(named, ""),
                patient_id=listing.patient_id,
                accession=listing.accession,
                names=names,
            )
            site = study_ids.site or export.site or listing.facts.get("site") or name
            found.append(ExportedStudy(listing=listing, study_ids=study_ids, site=site))
    return found


def _listings(export: Export, finder: CaseFinder, progress: Progress) -> list[Listing]:
    try:
        return list(finder.survey(export.folder, progress))
    except ImageError as error:
        log.warning("%s", error)
        return [Listing(path=export.folder, problem=error.reason)]
