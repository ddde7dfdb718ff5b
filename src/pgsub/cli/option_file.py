"""--config: a command's options from a TOML file, under the names of their flags. The command line wins over it.

One file can serve every command of a move, so a key that only another command has is passed over. A table that is named
after a command holds options for that command alone. Where a flag means something else, only that table can give it.
"""

import tomllib
from pathlib import Path
from typing import Any

import typer

from pgsub.core.errors import Usage

_NOT_FROM_A_FILE = ("config", "help")
_WITH_ANOTHER_MEANING = {"verify": "table", "refresh": "publication", "rollback": "reverse"}


def load(context: typer.Context, path: str | None) -> None:
    if not path:
        return
    commands: dict[str, Any] = vars(context.find_root().command)["commands"]
    options = {name: _options_of(command) for name, command in commands.items()}
    content = _read(Path(path))
    sections = {name: content.pop(name) for name in commands if isinstance(content.get(name), dict)}
    _require_known(path, content, {key for each in options.values() for key in each})
    for name, section in sections.items():
        _require_known(f"{path}, in [{name}]", section, set(options[name]))
    command = str(context.info_name)
    own = options[command]
    given = {key: value for key, value in content.items() if _flag(key) != _WITH_ANOTHER_MEANING.get(command)}
    given |= sections.get(command, {})
    context.default_map = {
        own[flag].name: _checked(path, key, own[flag], value)
        for key, value in given.items()
        if (flag := _flag(key)) in own
    }


def _read(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text("utf-8-sig"))
    except OSError as error:
        raise Usage(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise Usage(f"{path} is not in UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise Usage(f"{path} is not TOML: {error}", hint='Text needs quotes, as in: max-rate = "50MB"') from None


def _options_of(command: Any) -> dict[str, Any]:
    flags = ((flag[2:], option) for option in command.params for flag in option.opts if flag.startswith("--"))
    return {flag: option for flag, option in flags if flag not in _NOT_FROM_A_FILE}


def _flag(key: str) -> str:
    return key.lower().replace("_", "-").removeprefix("--")


def _require_known(place: str, given: dict[str, Any], known: set[str]) -> None:
    from difflib import get_close_matches

    for key in given:
        if _flag(key) not in known:
            hint = "".join(f"Did you mean {each}?" for each in get_close_matches(_flag(key), known, 1))
            raise Usage(f"{place}: there is no option {key}", hint=hint)


def _checked(path: str, key: str, option: Any, value: object) -> object:
    """Returns what the command line would give."""
    if option.is_flag:
        if not isinstance(value, bool):
            raise Usage(f"{path}: {key} must be true or false")
        return value
    values = value if isinstance(value, list) and option.multiple else [value]
    if any(type(each) not in (str, int, float) for each in values):
        raise Usage(f"{path}: {key} must be text or a number{', or a list of those' * option.multiple}")
    return list(map(str, values)) if option.multiple else str(value)
