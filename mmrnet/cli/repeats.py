"""No option may silently drop a repeat: the rule for the commands, and for scripts."""

import argparse
from collections import Counter
from collections.abc import Iterable
from typing import Any

from typer.core import TyperCommand

__all__ = ["StrictCommand", "StrictParser"]

_SET = "--set"


class StrictCommand(TyperCommand):
    """A command that refuses a second value where it can use only one."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        values, _, given = self.make_parser(ctx).parse_args(list(args))
        for option, count in Counter(given).items():
            is_flag = getattr(option, "is_flag", False) and not option.secondary_opts
            if count > 1 and not (option.multiple or is_flag):
                ctx.fail(_given_twice(option.opts[0]))
            if _SET in option.opts and (conflict := _conflict(values[option.name])):
                ctx.fail(conflict)
        return super().parse_args(ctx, args)


class StrictParser(argparse.ArgumentParser):
    """The same rule for a script. Its `--set` must be an option with `action="append"`."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.register("action", None, _StoreOnce)

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        options, rest = super().parse_known_args(args, namespace)
        vars(options).pop("_given", None)
        if conflict := _conflict(getattr(options, "set", None) or ()):
            self.error(conflict)
        return options, rest


class _StoreOnce(argparse.Action):
    def __call__(
        self, parser: argparse.ArgumentParser, options: Any, value: Any, name: str | None = None
    ) -> None:
        given = vars(options).setdefault("_given", set())
        if self.dest in given:
            parser.error(_given_twice(str(name)))
        given.add(self.dest)
        setattr(options, self.dest, value)


def _given_twice(name: str) -> str:
    return f"{name} is given more than once, but takes one value. Give it once."


def _conflict(changes: Iterable[str]) -> str | None:
    """Say which key two changes of the recipe disagree about, if any."""
    seen: dict[str, str] = {}
    for change in changes:
        key, _, value = map(str.strip, change.partition("="))
        if seen.setdefault(key, value) != value:
            return f"{_SET} gives {key} both {seen[key]!r} and {value!r}. Give it once."
    return None
