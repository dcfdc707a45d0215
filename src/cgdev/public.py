"""The library's Device, DeviceNode and Health: dataclasses with the members of the model's.

The model has named tuples, as dataclasses would make a hook a fifth slower. But json.dumps and
the % operator take a tuple apart, so the library hands out none.
"""

from __future__ import annotations

import copy
import dataclasses
import functools
from typing import TYPE_CHECKING, Any

from cgdev.model import devices


def _as_dataclass(kind: Any) -> type:
    defaults = kind._field_defaults
    fields = [
        (name, Any, dataclasses.field(default_factory=functools.partial(copy.copy, defaults[name])))
        if name in defaults
        else name
        for name in kind._fields
    ]
    members = {k: v for k, v in vars(kind).items() if k[0] != "_" and k not in kind._fields}
    members.update(replace=dataclasses.replace, _replace=dataclasses.replace)
    members["__hash__"] = lambda self: hash(getattr(self, kind._fields[0]))
    made = dataclasses.make_dataclass(kind.__name__, fields, namespace=members)
    made.__module__, made.__doc__ = __name__, kind.__doc__
    return made


if TYPE_CHECKING:
    Device = devices.Device
    DeviceNode = devices.DeviceNode
    Health = devices.Health
else:
    Device, DeviceNode, Health = map(
        _as_dataclass, (devices.Device, devices.DeviceNode, devices.Health)
    )


def published(found: list[devices.Device]) -> list[Device]:
    return [
        Device(*each)._replace(
            nodes=tuple(DeviceNode(*node) for node in each.nodes), details=dict(each.details)
        )
        for each in found
    ]


def is_device(value: object) -> bool:
    kind: Any = Device
    return isinstance(value, kind)
