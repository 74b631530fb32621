"""The list of keys in `--help`, read from the config dataclasses and their comments."""

import dataclasses
import inspect
import re
from collections.abc import Iterator


def describe_keys(config: object, prefix: str = "") -> Iterator[str]:
    """One line for each key of a config that holds the defaults, the nested groups last."""
    assert dataclasses.is_dataclass(config)
    source = "".join(inspect.getsource(cls) for cls in type(config).__mro__[:-1])
    values = {field.name: getattr(config, field.name) for field in dataclasses.fields(config)}
    for name, value in sorted(values.items(), key=lambda item: dataclasses.is_dataclass(item[1])):
        declaration, _, comment = re.findall(rf"^    {name}: (.*)", source, re.MULTILINE)[0].partition("  # ")
        if dataclasses.is_dataclass(value):
            yield f"\n  {name}: {comment}" if comment else ""
            yield from describe_keys(value, f"{prefix}{name}.")
        else:
            options = "".join(re.findall(r"Literal\[(.*?)\]", declaration)).replace('"', "")
            yield f"  {f'{prefix}{name}={_as_typed(value)}':<34} {'; '.join(filter(None, [options, comment]))}".rstrip()


def _as_typed(value: object) -> str:
    if isinstance(value, tuple):
        return f"[{','.join(map(_as_typed, value))}]"
    if value is None or isinstance(value, bool):
        return "null" if value is None else str(value).lower()
    return f"{value:g}" if isinstance(value, float) else str(value)
