"""The families of devices. Outside this package no code knows one vendor from another."""

from __future__ import annotations

from cgdev.providers.ascend import Ascend
from cgdev.providers.base import Provider
from cgdev.providers.nvidia import Nvidia

TYPE_CHECKING = False
if TYPE_CHECKING:
    from cgdev.config import Config

# A PCI function goes to the first provider that claims it.
BUILT_IN = (Nvidia, Ascend)


def for_config(config: Config) -> list[Provider]:
    return [provider(config) for provider in BUILT_IN]
