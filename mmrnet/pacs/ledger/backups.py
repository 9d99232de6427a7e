"""Copy what cannot be made again from the folder of a batch or a node, even while it runs."""

import os
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

from mmrnet.errors import RunError
from mmrnet.pacs.folders import LEDGER, OUTBOX, sync
from mmrnet.pacs.ledger.schema import checked, unusable, version_of
from mmrnet.storage import atomic_write


def backup(folder: str | os.PathLike[str], target: str | os.PathLike[str]) -> Path:
    """Copy the ledger and the undelivered results, as of one moment, into a new private folder.

    Raises
    ------
    RunError
        If the ledger is absent, emptied or damaged, or `target` already holds something.
    """
    folder, target = Path(folder), Path(target)
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise RunError(f"{target} is in use, and a backup overwrites nothing. Give a new folder.")
    with closing(checked(folder)) as db, atomic_write(target) as draft:
        for one in (draft, draft / OUTBOX):
            one.mkdir(mode=0o700)
        (draft / LEDGER).touch(0o600)
        try:
            # While this reads, no delivery can be recorded, and so none of its files is pruned.
            db.execute("BEGIN")
            # Format 1 knows a delivered result only by its files.
            only = "WHERE sent_at IS NULL" if version_of(db) > 1 else ""
            names = db.execute(f"SELECT folder FROM deliveries {only}").fetchall()
            with closing(sqlite3.connect(draft / LEDGER)) as copy:
                db.backup(copy)
        except sqlite3.DatabaseError as error:
            raise unusable(folder / LEDGER, error) from None
        for (name,) in names:
            if (folder / OUTBOX / name).is_dir():
                shutil.copytree(folder / OUTBOX / name, draft / OUTBOX / name)
        db.rollback()
        sync(*draft.rglob("*"), draft)
    sync(target.parent)
    return target
