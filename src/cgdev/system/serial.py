"""Named tuples to JSON values and back, keeping what a later release has added."""

import functools
from collections.abc import Mapping
from typing import Any, TypeVar

T = TypeVar("T")


@functools.cache
def _fields(kind: Any) -> tuple[str, ...]:
    """A class that stores only some of its fields has `stored_fields`."""
    is_partly_stored = hasattr(kind, "stored_fields")
    return tuple(kind.stored_fields() if is_partly_stored else getattr(kind, "_fields", ()))


def load(kind: type[T], stored: Mapping[str, Any], **converted: Any) -> T:
    """Keys that `kind` does not have are ignored."""
    known = {name: stored[name] for name in _fields(kind) if name in stored}  # type: ignore[arg-type]
    return kind(**{**known, **converted})


def dump(value: Any, earlier: Any = None) -> Any:
    """`earlier` is what was stored for the value. Each object keeps its unknown keys from there.

    In a list, an object is known by its first field.
    """
    if value is None or isinstance(value, (str, int, float)):
        return value
    old = earlier if isinstance(earlier, dict) else {}
    if names := _fields(value.__class__):
        return {**old, **{name: dump(getattr(value, name), old.get(name)) for name in names}}
    if isinstance(value, dict):
        return {key: dump(item, old.get(key)) for key, item in value.items()}
    if not (value and _fields(value[0].__class__)):
        return value
    key = _fields(value[0].__class__)[0]
    kept = earlier if isinstance(earlier, list) else []
    old = {str(item.get(key)): item for item in kept if isinstance(item, dict)}
    return [dump(item, old.get(str(getattr(item, key)))) for item in value]
