"""The list of keys in `--help`."""

from collections.abc import Callable

from msgspec import inspect

from detector.config.keys import alternatives, declared_keys, flatten, meaning, to_dict


def describe_keys(schema: type, is_listed: Callable[[str], bool], model_is_stored: bool) -> str:
    """One line for each key, with its default, its choices and its meaning. A blank line sets each group apart."""
    defaults = flatten(to_dict(schema()))
    groups: dict[str, list[str]] = {"": []}
    for key, hint in declared_keys(schema).items():
        if not is_listed(key):
            continue
        group = key.rpartition(".")[0]
        default = "(stored)" if group == "model" and model_is_stored else _as_typed(defaults[key])
        choices = [
            ", ".join(map(str, kind.values)) for kind in alternatives(hint) if isinstance(kind, inspect.LiteralType)
        ]
        groups.setdefault(group, []).append(f"  {f'{key}={default}':<34} {'; '.join([*choices, meaning(hint)])}")
    return "\n\n".join("\n".join(lines) for lines in groups.values())


def _as_typed(value: object) -> str:
    if isinstance(value, list):
        return f"[{','.join(map(_as_typed, value))}]"
    if value is None or isinstance(value, bool):
        return "null" if value is None else str(value).lower()
    return f"{value:g}" if isinstance(value, float) else str(value)
