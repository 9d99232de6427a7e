"""One file of options for `serve`, `batch` and the pull. The command line wins over it."""

from collections.abc import Collection
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, get_type_hints

import typer

from mmrnet.cli.options import usage_errors

_COMMANDS = ("serve", "batch")
_PULL_OPTIONS = ("pull-from", "days", "first", "last", "accessions", "move-to", "keep-days")
_LIST_RULE = "accessions="


def _read(path: Path, known: Collection[str]) -> dict[str, list[str]]:
    """Values stay text, as on a command line, so that the AE title `007` is not the number 7."""
    import yaml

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
    values: dict[str, list[str]] = {}
    for name, value in top.value if top else ():
        key = str(name.value).replace("_", "-")
        where = f"{path}, line {name.start_mark.line + 1}: {key!r}"
        items = value.value if isinstance(value, yaml.SequenceNode) else [value]
        if key not in known:
            near = get_close_matches(key, known, n=1)
            hint = f"Did you mean {near[0]!r}?" if near else "See --help for the options."
            raise ValueError(f"{where} is not an option. {hint}")
        if key in values:
            raise ValueError(f"{where} is given twice. Give it once, with a list if need be.")
        if not all(isinstance(item, yaml.ScalarNode) and item.value for item in items):
            raise ValueError(f"{where} needs a value, or a list of values.")
        values[key] = [item.value for item in items]
    return values


def _key(parameter: Any) -> str:
    return parameter.opts[0].removeprefix("--")


def _known_keys(context: typer.Context) -> set[str]:
    # A script belongs to no group, so `run_script` puts mmrnet's commands in its context.
    group: Any = context.obj or context.find_root().command
    shared = {_key(one) for name in _COMMANDS for one in group.commands[name].params}
    return {*_PULL_OPTIONS, *shared} - {"config"}


def _set_defaults(context: typer.Context, path: Path | None) -> None:
    if not path:
        return

    def resolved(text: str, prefix: str) -> str:
        """Let a path after the prefix start from the folder of the file."""
        if not text.startswith(prefix) or text == prefix:
            return text
        return prefix + str(path.absolute().parent / Path(text.removeprefix(prefix)).expanduser())

    with usage_errors():
        values = _read(path, _known_keys(context))
    types = get_type_hints(context.command.callback)
    parameters: dict[str, Any] = {_key(one): one for one in context.command.params}
    context.default_map = {}
    for key in values.keys() & parameters.keys():
        one, texts = parameters[key], values[key]
        one.envvar = None  # A variable left in a shell must not change the file's model.
        if len(texts) != 1 and not one.multiple:
            raise typer.BadParameter(f"{path}: {key!r} takes one value.")
        if key == "eligible" or types[one.name] in (Path, Path | None):
            texts = [resolved(text, _LIST_RULE if key == "eligible" else "") for text in texts]
        context.default_map[one.name] = texts if one.multiple else texts[0]


_HELP = "Read options from this YAML file."
Config = Annotated[
    Path | None, typer.Option(metavar="FILE", is_eager=True, callback=_set_defaults, help=_HELP)
]
