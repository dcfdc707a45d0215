"""The vendors' real libraries, on a machine that has none of their devices."""

import os
import re
import subprocess

import pytest

from cgdev.hardware.providers.runtimes import AbsentError, level_zero
from cgdev.hardware.providers.runtimes.cuda import Cuda
from cgdev.hardware.providers.runtimes.hip import Hip
from cgdev.system import forked
from support.tools import need_compiler

# The CUDA toolkit's stubs/libcuda.so, which no Debian package of the main archive has.
STUB = os.environ.get("CGDEV_CUDA_STUB")
EXPECTED = {Hip: [], level_zero.LevelZero: []}
if STUB:
    EXPECTED[Cuda] = f"{STUB} is the toolkit's stub, which has no device"


@pytest.mark.parametrize("kind", EXPECTED)
def test_every_symbol_resolves_and_no_device_is_reported_as_that(kind):
    runtime = kind()
    runtime.libraries = (STUB,) if kind is Cuda else runtime.libraries
    names = re.findall(r"int (\w+)\(", runtime.declarations)

    def ask():
        try:
            runtime.load()
        except AbsentError:
            return None
        lacking = [name for name in names if not hasattr(runtime.library, name)]
        try:
            return lacking, runtime.devices()
        except AbsentError as error:
            return lacking, str(error)

    answer = forked.call(runtime.name, ask, 60)
    if answer is None or (kind is not Cuda and answer[1]):
        pytest.skip(f"needs {runtime.libraries[-1]}, and none of its devices")
    assert len(names) >= 5 and answer == [[], EXPECTED[kind]]


def test_level_zeros_structures_and_numbers_are_those_of_its_header():
    need_compiler("level_zero/ze_api.h")
    ffi = level_zero.LevelZero().ffi
    facts = {
        "ZE_INIT_FLAG_GPU_ONLY": level_zero.GPUS_ONLY,
        "ZE_COMMAND_QUEUE_MODE_SYNCHRONOUS": level_zero.SYNCHRONOUS,
        "ZE_RESULT_ERROR_UNINITIALIZED": level_zero.LevelZero.no_device[0],
    }
    for name, number in level_zero.TYPES.items():
        facts[f"ZE_STRUCTURE_TYPE_{name[3:-2].upper()}"] = number
        facts[f"sizeof({name})"] = ffi.sizeof(name)
        facts.update({f"offsetof({name}, {k})": f.offset for k, f in ffi.typeof(name).fields})
    lines = [f'_Static_assert({what} == {value}, "{what}");' for what, value in facts.items()]
    source = "\n".join(["#include <stddef.h>", "#include <level_zero/ze_api.h>", *lines])
    command = ["cc", "-fsyntax-only", "-xc", "-"]
    done = subprocess.run(command, input=source, text=True, capture_output=True, check=False)
    assert (done.returncode, done.stderr) == (0, "")
