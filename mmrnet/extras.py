"""Packages that only some users install."""

from importlib import import_module
from types import ModuleType

from mmrnet.errors import RunError


def require(module: str, *, extra: str, purpose: str) -> ModuleType:
    """Import an optional package, or name the extra that provides it."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise RunError(
            f"{purpose} needs {error.name}, which is not installed. Install mmrnet again with its "
            f"'{extra}' extra: pip install '.[{extra}]' in its source folder."
        ) from None
