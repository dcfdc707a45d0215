"""Stands in for nvidia-ml-py. `install` copies it to where a command finds it as pynvml.

Each GPU's answers are in a JSON file beside it, by bus. A query's entry is its result, or
{"error": N}, or {"sleep": SECONDS, "then": RESULT}. A query with no entry is not supported.
"""

import ctypes
import fcntl
import json
import os
import shutil
import time
from pathlib import Path
from types import SimpleNamespace

NVML_MEMORY_ERROR_TYPE_UNCORRECTED, NVML_VOLATILE_ECC = 1, 0
ANSWERS = Path(__file__).with_name("nvml.json")


def install(bench, answers):
    """Returns the settings for `bench.cgdev`."""
    shutil.copy(__file__, bench.directory / "pynvml.py")
    (bench.directory / ANSWERS.name).write_text(json.dumps(answers))
    return {"env": {**os.environ, "PYTHONPATH": str(bench.directory)}}


class NVMLError(Exception):
    def __init__(self, value):
        self.value = value


class c_nvmlGpuFabricInfo_t(ctypes.Structure):
    _fields_ = (("status", ctypes.c_uint), ("state", ctypes.c_ubyte))


def _answer(bus, query, default=None):
    every = json.loads(ANSWERS.read_text())
    answer = {**every.get("all", {}), **every.get(bus, {})}.get(query, default)
    if isinstance(answer, dict) and "sleep" in answer:
        with open(ANSWERS) as file:
            if answer.get("in turn"):
                fcntl.flock(file, fcntl.LOCK_EX)
            time.sleep(answer["sleep"])
        return answer.get("then")
    if answer is None or isinstance(answer, dict):
        raise NVMLError(answer["error"] if answer else 3)
    return answer


def nvmlInit():
    ANSWERS.with_name("asked").touch()
    _answer("all", "Init", True)


def nvmlDeviceGetHandleByPciBusId(address):
    _answer(address[5:7].decode(), "Handle", True)
    return address[5:7].decode()


def nvmlDeviceGetFieldValues(bus, fields):
    value = SimpleNamespace(uiVal=_answer(bus, f"Field{fields[0]}"))
    return [SimpleNamespace(nvmlReturn=0, value=value)]


def nvmlDeviceGetGpuFabricInfo(bus, reference):
    reference._obj.state, reference._obj.status = _answer(bus, "Fabric")


def nvmlDeviceGetNvLinkState(bus, link):
    if link >= len(_answer(bus, "Links")):
        raise NVMLError(2)
    return 1


def nvmlDeviceGetNvLinkRemotePciInfo(bus, link):
    return SimpleNamespace(busId=f"00000000:{_answer(bus, 'Links')[link].upper()}:00.0")


def nvmlDeviceGetComputeRunningProcesses(bus):
    return [SimpleNamespace(pid=pid) for pid in _answer(bus, "Processes", [])]


def __getattr__(name):
    if not name.startswith("nvmlDeviceGet"):
        raise AttributeError(name)
    return lambda bus, *_: _answer(bus, name.removeprefix("nvmlDeviceGet"))
