"""From a chip's health and error codes to its level, by a table like Huawei's faultCode.json."""

from __future__ import annotations

import json

from cgdev.config import decoded, read_trusted
from cgdev.errors import ConfigError
from cgdev.model.devices import LEVELS, Health, Level

KEYS: dict[str, Level] = {
    "NotHandleFaultCodes": "not-handled",
    "SubHealthFaultCodes": "sub-healthy",
    "RestartRequestCodes": "restart-request",
    "RestartBusinessCodes": "restart-job",
    "FreeRestartNPUCodes": "restart-when-free",
    "RestartNPUCodes": "restart-device",
    "PreSeparateNPUCodes": "pre-isolated",
    "SeparateNPUCodes": "isolated",
}
# The code given to a chip that answers "not ready". With no table, only this code causes a reset.
DROPPED = 0x40F84E00
# Faults of the chip's own network ports, which a single-node job does not need.
NETWORK = (0x81078603, 0x81078607, 0x110001024, 0x110000002)
WORDS = {0: "OK", 1: "a warning", 2: "an alarm", 3: "a critical alarm", 0xFFFFFFFF: "absent"}
MINOR = 1


def table(path: str | None) -> dict[int, Level]:
    """Each code's level. Keys of the table that are not about a chip's level are ignored."""
    levels: dict[int, Level] = {DROPPED: "restart-device"}
    if path is None:
        return levels
    content = read_trusted(path, "fault table")
    try:
        document = json.loads(decoded(content))
        if not (isinstance(document, dict) and document.keys() & KEYS):
            raise ValueError("it has none of the keys of faultCode.json, such as RestartNPUCodes")
        # In this order, a code that is listed twice gets the worse level.
        for key, level in KEYS.items():
            codes = document.get(key) or []
            if not (isinstance(codes, list) and all(isinstance(code, str) for code in codes)):
                raise ValueError(f"{key} is not a list of codes in quotes")
            levels.update({_code(key, code): level for code in codes})
    except (ValueError, RecursionError, ConfigError) as error:
        raise ConfigError(f"cannot use the fault table {path}: {error}") from None
    return levels


def _code(key: str, text: str) -> int:
    try:
        return int(text, 16)
    except ValueError:
        raise ValueError(f"{key} has {text[:40]!r}, which is not hexadecimal") from None


def judge(severity: int, codes: list[int], levels: dict[int, Level]) -> Health:
    """`severity` is DCMI's health value, which is that of the chip's worst event."""
    own = [code for code in codes if code not in NETWORK]
    listed = [levels[code] for code in own if code in levels]
    if listed:
        level = max(listed, key=LEVELS.index)
    elif severity not in WORDS:
        level = "unknown"
    elif own:
        level = "not-handled" if severity <= MINOR else "isolated"
    elif severity == 0:
        level = "healthy"
    else:
        level = "sub-healthy" if codes or severity == MINOR else "isolated"
    said = f"DCMI reports {WORDS.get(severity, f'the health {severity}')}" if severity else None
    return Health(level, tuple(f"{code:08X}" for code in codes), said)
