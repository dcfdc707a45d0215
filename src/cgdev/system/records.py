"""The base of cgdev's plain records.

Importing dataclasses costs more than starting Python, and typing.NamedTuple a third as much.
A job's start can afford neither, so records get the little that they need from here.
"""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from typing_extensions import Self, dataclass_transform
else:

    def dataclass_transform():
        return lambda cls: cls


@dataclass_transform()
class Record:
    """A subclass's annotations are its fields, and its class attributes their defaults."""

    def __init_subclass__(cls) -> None:
        cls._fields = dict.fromkeys(cls.__annotations__)  # type: ignore[attr-defined]
        cls._defaults = {  # type: ignore[attr-defined]
            name: vars(cls)[name] for name in cls.__annotations__ if name in vars(cls)
        }

    def __init__(self: Any, *ordered: object, **named: object) -> None:
        values = vars(self)
        values.update(self._defaults)
        values.update(zip(self._fields, ordered), **named)
        if values.keys() != self._fields.keys():
            wrong = ", ".join(sorted(values.keys() ^ self._fields.keys()))
            raise TypeError(f"{type(self).__name__}: missing or unknown fields: {wrong}")

    def replace(self, **changes: object) -> Self:
        return type(self)(**{**vars(self), **changes})

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)

    def __hash__(self: Any) -> int:
        return hash(tuple(getattr(self, name) for name in self._fields))

    def __repr__(self: Any) -> str:
        fields = ", ".join(f"{name}={getattr(self, name)!r}" for name in self._fields)
        return f"{type(self).__name__}({fields})"
