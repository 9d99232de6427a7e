"""Tasks for worker processes, which must be able to import them."""

import os
import signal
import time
from pathlib import Path

from mmrnet.errors import ImageError

FAULTY_DECODERS = """
import os, time, imagecodecs
imagecodecs.jpegls_decode = lambda *a, **k: os._exit(134)
imagecodecs.jpeg2k_decode = lambda *a, **k: time.sleep(600)
"""


def chore(item):
    """Return the item with the process that did it, unless the item asks for trouble."""
    if item == "killed":
        os.kill(os.getpid(), signal.SIGKILL)
    if item == "refused":
        raise ImageError("a refusal")
    if isinstance(item, Path):  # Says who it is, and hangs.
        item.write_text(str(os.getpid()))
        time.sleep(600)
    if isinstance(item, float):
        time.sleep(item)
    return item, os.getpid()


def wait_for(condition, limit_s=120):
    deadline = time.monotonic() + limit_s
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return value
