"""The library among its caller's threads, forks and signal handlers."""

import multiprocessing
import subprocess
import time

import pytest

from cgdev.system import programs
from support.bench import run
from support.marks import only_v2

pytestmark = only_v2


def test_first_calls_do_not_hang_on_a_module_that_another_thread_is_importing(kernel):
    program = """
import importlib, sys, threading, time
from cgdev.hardware import topology
topology.HWLOC_SECONDS, begun = 10, threading.Event()

class Slow:
    def find_spec(self, name, *_):
        if name == "cgdev._hwloc":
            sys.meta_path.remove(self)
            spec = importlib.util.find_spec(name)
            create = spec.loader.create_module
            spec.loader.create_module = lambda s: (begun.set(), time.sleep(0.5), create(s))[2]
            return spec

sys.meta_path.insert(0, Slow())
threading.Thread(target=importlib.import_module, args=["cgdev._hwloc"]).start()
begun.wait()
print(len(node.devices()))
"""
    assert run(kernel.python(f"import importlib.util\n{program}")).stdout == "8\n"


@pytest.mark.parametrize(
    "call", ["node.devices()", "job.popen(['true']).wait()", "node.run(['true'])"]
)
def test_a_worker_that_is_forked_just_then_hangs_no_call(kernel, call):
    program = f"""
import multiprocessing, os, threading, time
job, workers, pipe = node.grant("j"), [], os.pipe
os.unlink("{kernel.state}/pci.json")

def start_worker():
    workers.append(multiprocessing.get_context("fork").Process(target=time.sleep, args=[40]))
    workers[-1].start()

def pipe_and_let_another_thread_fork():
    os.pipe, ends = pipe, pipe()
    other.start()
    other.join(0.3)
    return ends

other, os.pipe = threading.Thread(target=start_worker), pipe_and_let_another_thread_fork
{call}
other.join()
print(workers[0].is_alive())
workers[0].kill()
"""
    assert run(kernel.python(program)).stdout == "True\n"


@pytest.mark.slow
@pytest.mark.parametrize("threads", [0, 1])
def test_control_c_at_any_moment_leaves_no_lock_held_and_no_descriptor_open(kernel, threads):
    program = f"""
import os, random, signal, subprocess, threading, time
for _ in range({threads}):
    threading.Thread(target=time.sleep, args=[1000], daemon=True).start()
signal.signal(signal.SIGALRM, signal.default_int_handler)
node.grant("j", gpus=1).release()
before, kept = sorted(os.listdir("/proc/self/fd")), []
for _ in range(300):
    try:
        signal.setitimer(signal.ITIMER_REAL, random.uniform(0.0001, 0.012))
        node.grant("j", gpus=1)
        node.release("j")
        while True:
            time.sleep(0.001)
    except KeyboardInterrupt as interrupt:
        kept.append(interrupt)  # As an interactive Python does.
    assert sorted(os.listdir("/proc/self/fd")) == before
    node.release("j")
print(len(kept), signal.getsignal(signal.SIGALRM).__name__)
"""
    assert run(kernel.python(program)).stdout == "300 default_int_handler\n"


@pytest.mark.parametrize("threads", [0, 1])
def test_a_signal_handler_can_release_a_job(kernel, threads):
    program = f"""
import os, signal, threading, time
from cgdev.cgroups import tree
for _ in range({threads}):
    threading.Thread(target=time.sleep, args=[1000], daemon=True).start()
first, make = node.grant("first", gpus=1), tree.make
signal.signal(signal.SIGCHLD, lambda *_: first.release())
tree.make = lambda path: (os.kill(os.getpid(), signal.SIGCHLD), time.sleep(0.05), make(path))
node.grant("second", gpus=1)
print([job.id for job in node.jobs()])
"""
    assert run(kernel.python(program)).stdout == "['second']\n"


def test_control_c_ends_a_wait_for_the_lock(kernel):
    program = f"""
import fcntl, signal
node.devices()
fcntl.flock(held := open("{kernel.state}/lock"), fcntl.LOCK_EX)
signal.signal(signal.SIGALRM, signal.default_int_handler)
signal.setitimer(signal.ITIMER_REAL, 0.3)
try:
    node.grant("j")
except KeyboardInterrupt as interrupt:
    print(interrupt.__context__)
"""
    assert run(kernel.python(program)).stdout == "None\n"


def test_a_programs_input_ends_whoever_else_holds_it(monkeypatch, version):
    """As a worker does that another thread forks just after the program's start."""
    workers, popen = [], subprocess.Popen

    def popen_and_fork(*arguments, **keywords):
        child = popen(*arguments, **keywords)
        workers.append(multiprocessing.get_context("fork").Process(target=time.sleep, args=[60]))
        workers[0].start()
        return child

    monkeypatch.setattr(subprocess, "Popen", popen_and_fork)
    try:
        assert programs.output(["cat"], 5, b"given") == "given"
    finally:
        workers[0].kill()
        workers[0].join()
