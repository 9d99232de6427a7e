"""One file of options for `serve`, `batch` and the pull. The command line wins over it."""

import argparse
import sys
from collections.abc import Collection, Iterable, Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, get_type_hints

import typer

__all__ = ["Config", "parse_with_config"]

_HELP = "A YAML file that gives options by name."
_COMMANDS = ("serve", "batch")
_PULL_OPTIONS = ("pull-from", "days", "first", "last", "accessions", "move-to", "keep-days")
_LIST_RULE = "accessions="
_SWITCH = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


class _File:
    """Values stay text, as on a command line, so that the title `007` is not the number 7."""

    def __init__(self, path: Path, own: Iterable[str]) -> None:
        import yaml

        self._path = path
        try:
            top = yaml.compose(path.read_bytes(), yaml.BaseLoader)
        except OSError as error:
            raise ValueError(f"{path} cannot be read: {error.strerror}.") from None
        except yaml.YAMLError as error:
            mark = getattr(error, "problem_mark", None)
            raise ValueError(
                f"{path}{f', line {mark.line + 1},' if mark else ''} is not YAML. Write each "
                "option as in 'port: 11112', and put quotes round a value with special signs."
            ) from None
        if top and not isinstance(top, yaml.MappingNode):
            raise ValueError(f"{path} gives no options. Write each one as in 'port: 11112'.")
        known = {*own, *_shared_keys()} - {"config", "help"}
        self.values: dict[str, list[str]] = {}
        for name, value in top.value if top else ():
            key = str(name.value).replace("_", "-")
            where = f"{path}, line {name.start_mark.line + 1}: {key!r}"
            items = value.value if isinstance(value, yaml.SequenceNode) else [value]
            if key not in known:
                raise ValueError(f"{where} is not an option. {_suggestion(key, known)}")
            if key in self.values:
                raise ValueError(f"{where} is given twice. Give it once, with a list if need be.")
            if not all(isinstance(item, yaml.ScalarNode) and item.value for item in items):
                raise ValueError(f"{where} needs a value, or a list of values.")
            self.values[key] = [item.value for item in items]

    def texts(self, key: str, *, is_path: bool, is_repeatable: bool) -> list[str]:
        texts = self.values[key]
        if len(texts) != 1 and not is_repeatable:
            raise ValueError(f"{self._path}: {key!r} takes one value.")
        if key == "eligible":
            return list(map(self._rule, texts))
        return list(map(self._beside, texts)) if is_path else texts

    def switch(self, key: str) -> bool:
        (text,) = self.texts(key, is_path=False, is_repeatable=False)
        if text.lower() not in _SWITCH:
            raise ValueError(f"{self._path}: {key!r} must be true or false, and is {text!r}.")
        return _SWITCH[text.lower()]

    def _rule(self, rule: str) -> str:
        file = rule.removeprefix(_LIST_RULE)
        return _LIST_RULE + self._beside(file) if file and file != rule else rule

    def _beside(self, text: str) -> str:
        return str(self._path.absolute().parent / Path(text).expanduser())


def _suggestion(key: str, known: Collection[str]) -> str:
    near = get_close_matches(key, known, n=1)
    return f"Did you mean {near[0]!r}?" if near else f"The options are {', '.join(sorted(known))}."


def _key(parameter: Any) -> str:
    return parameter.opts[0].removeprefix("--")


def _shared_keys() -> set[str]:
    from mmrnet.cli import app

    group: Any = typer.main.get_command(app)
    return {*_PULL_OPTIONS, *(_key(p) for name in _COMMANDS for p in group.commands[name].params)}


def _set_defaults(context: typer.Context, path: Path | None) -> None:
    if not path:
        return
    parameters: dict[str, Any] = {_key(one): one for one in context.command.params}
    types = get_type_hints(context.command.callback)
    context.default_map = {}
    try:
        file = _File(path, parameters)
        for key in file.values.keys() & parameters.keys():
            one = parameters[key]
            one.envvar = None  # A variable left in a shell must not change the file's model.
            if getattr(one, "is_flag", False):
                context.default_map[one.name] = file.switch(key)
            else:
                is_path = types[one.name] in (Path, Path | None)
                texts = file.texts(key, is_path=is_path, is_repeatable=one.multiple)
                context.default_map[one.name] = texts if one.multiple else texts[0]
    except ValueError as error:
        raise typer.BadParameter(str(error)) from None


Config = Annotated[
    Path | None, typer.Option(metavar="FILE", is_eager=True, callback=_set_defaults, help=_HELP)
]


def parse_with_config(
    parser: argparse.ArgumentParser, arguments: Sequence[str] | None = None
) -> argparse.Namespace:
    """Give a script's parser the option `--config FILE`, and parse the command line.

    The file's options are put before the command line's, less those that it gives or rules out.
    As defaults, they would escape the parser's checks of required and exclusive options.
    """
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    parser.add_argument("--config", type=Path, metavar="FILE", help=_HELP)
    actions = {one.dest.replace("_", "-"): one for one in parser._actions}
    scout = argparse.ArgumentParser(parser.prog, add_help=False)
    for key, action in actions.items():
        scout.add_argument(
            *action.option_strings, dest=key, nargs="?", const="", default=argparse.SUPPRESS
        )
    given = vars(scout.parse_known_args(arguments)[0])
    if not given.get("config"):
        return parser.parse_args(arguments)
    decided = {actions[key] for key in given}
    for group in parser._mutually_exclusive_groups:
        if not decided.isdisjoint(group._group_actions):
            decided.update(group._group_actions)
    added: list[str] = []
    try:
        file = _File(Path(given["config"]), actions)
        for key in file.values:
            if (one := actions.get(key)) is None or one in decided:
                continue
            if one.nargs == 0:
                added += [f"--{key}"] if file.switch(key) else one.option_strings[1:]
            else:
                repeats = isinstance(one, argparse._AppendAction)
                texts = file.texts(key, is_path=one.type is Path, is_repeatable=repeats)
                added += [f"--{key}={text}" for text in texts]
    except ValueError as error:
        parser.error(str(error))
    return parser.parse_args([*added, *arguments])
