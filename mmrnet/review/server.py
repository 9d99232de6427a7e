"""Starting and stopping the review's web server. Its address is known before any slow import."""

import errno
import getpass
import logging
import os
import secrets
import socket
import threading
import webbrowser
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from importlib import import_module
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import TYPE_CHECKING

from mmrnet.errors import RunError

if TYPE_CHECKING:
    from flask import Flask

log = logging.getLogger(__name__)

HOST = "127.0.0.1"
_THREADS = 12


def serve_review(
    source: str | os.PathLike[str],
    *,
    cohort: str | os.PathLike[str] | None = None,
    model: str | os.PathLike[str] | None = None,
    recipe: str | Path | None = None,
    settings: Mapping[str, object] | None = None,
    reader: str | None = None,
    port: int = 0,
    open_browser: bool = True,
    announce: Callable[[str], object] = lambda address: None,
    stop: threading.Event | None = None,
) -> None:
    """Serve the page on which a person checks and corrects each patient, until it is stopped.

    Parameters
    ----------
    source
        A cohort table, whose labels stay hidden, or the folder of a run, whose errors are shown.
    cohort
        A run's cohort table, if that has moved or the run does not name it.
    model
        A model, whose recipe reads the studies, and whose locator proposes their tumours.
    recipe, settings
        As for `train`. Without a model, they say which series is chosen and how tiles are kept.
    reader
        The name that is saved with each correction. The default is the login name.
    port
        The port on 127.0.0.1. The default is any free one.
    announce
        Called at once with the page's address, which holds the secret token.
    stop
        Once it is set, the function returns.

    Raises
    ------
    MmrnetError
        If the table, the run, the model, the recipe or the port cannot be used. A study that
        cannot be read is shown with its reason, and raises nothing.
    """
    path, stop = Path(source), stop or threading.Event()
    if not path.exists():
        raise RunError(f"{path} does not exist. Give a cohort table, or the folder of a run.")
    if cohort and not path.is_dir():
        raise RunError(f"--cohort names the table of a run, and {path} is no run. Leave it out.")
    if (recipe or settings) and (model or (path / "model").is_dir()):
        raise RunError("A model has its own recipe. Leave out --recipe and --set.")
    with _listening(port) as listener:
        token = secrets.token_urlsafe(24)
        address = f"http://{HOST}:{listener.getsockname()[1]}/{token}/"
        announce(address)  # A request that comes before we are ready waits in the socket's queue.

        from mmrnet.review.gallery import Gallery
        from mmrnet.review.preparation import Preparation
        from mmrnet.review.roster import cohort_roster, run_roster, setup_for
        from mmrnet.review.routes import create_app
        from mmrnet.review.viewer import Viewer
        from mmrnet.training.cache_limit import cache_in_use

        table = Path(cohort) if cohort else None
        roster = run_roster(path, table) if path.is_dir() else cohort_roster(path)
        setup = setup_for(roster, Path(model) if model else None, recipe, settings or {})
        with cache_in_use(), Preparation(setup) as preparation:
            gallery = Gallery(roster, setup, preparation)
            gallery.corrections.warn_of_unmatched(one.row.name for one in roster.entries)
            requests = [state.request for state in gallery.states()]
            preparation.recall(requests)
            app = create_app(gallery, Viewer(gallery, reader or getpass.getuser()), token)
            with _serving(app, listener), _browser_at(address) if open_browser else nullcontext():
                log.info(
                    "Corrections are saved in %s. Ctrl-C stops the review.",
                    gallery.corrections.path,
                )
                preparation.start(requests)
                if not stop.wait(1):  # The first screen comes before what the first click needs.
                    for module in ("mmrnet.dicom.annotations.points", "scipy.ndimage"):
                        import_module(module)
                stop.wait()


def _listening(port: int) -> socket.socket:
    try:
        return socket.create_server((HOST, port))
    except OSError as error:
        why = "is in use" if error.errno == errno.EADDRINUSE else "cannot be opened"
        raise RunError(f"Port {port} {why}. Choose another with --port.") from None


@contextmanager
def _browser_at(address: str) -> Iterator[None]:
    """Open the browser through a private file, since other users can read its command line."""
    with NamedTemporaryFile("w", prefix="mmrnet-review-", suffix=".html") as page:
        page.write(f'<!doctype html><meta http-equiv="refresh" content="0; url={address}">')
        page.flush()
        file = Path(page.name).as_uri()
        threading.Thread(target=webbrowser.open, args=[file], daemon=True).start()
        yield


@contextmanager
def _serving(app: "Flask", listener: socket.socket) -> Iterator[None]:
    from waitress import create_server, wasyncore

    from mmrnet.review.routes import MAX_BODY_BYTES

    logging.getLogger("waitress").setLevel(logging.ERROR)  # It warns of every short wait.
    connections: dict = {}
    server = create_server(
        app, connections, sockets=[listener], threads=_THREADS, max_request_body_size=MAX_BODY_BYTES
    )
    thread = threading.Thread(target=server.run, daemon=True)
    thread.start()
    try:
        yield
    finally:
        server.task_dispatcher.shutdown()
        server.trigger.pull_trigger(lambda: wasyncore.close_all(connections))
        thread.join()
