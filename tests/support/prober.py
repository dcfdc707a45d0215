"""A real process that asks the kernel what it may do with a device, and does a few chores."""

import ast
import contextlib
import os
import subprocess
import sys

# It imports all that it needs at the start, and then answers one call per line.
PROGRAM = """
import ast, ctypes, errno, os, resource, stat, sys
libc = ctypes.CDLL(None, use_errno=True)

def access(path, mode):
    return errno.errorcode[ctypes.get_errno()] if libc.access(os.fsencode(path), mode) else "ok"

def mknod(path, kind, major, minor):
    os.mknod(path, stat.S_IFCHR if kind == "c" else stat.S_IFBLK, os.makedev(major, minor))
    os.unlink(path)

def hold(path, flags):
    os.open(path, flags)

def become(uid):
    os.setgroups([])
    os.setresgid(uid, uid, uid)
    os.setresuid(uid, uid, uid)

def pty():
    master, slave = os.openpty()
    os.write(os.open(os.ttyname(slave), os.O_RDWR | os.O_NOCTTY), b"x")
    return "ok" if os.read(master, 1) == b"x" else "garbled"

def spawn():
    child = os.fork()
    if child == 0:
        os.setsid()
        os.closerange(0, 3)
        libc.pause()
    return child

def rename(name):
    libc.prctl(15, name.encode())

def limit_memlock(size):
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (size, size))

def memlock():
    return resource.getrlimit(resource.RLIMIT_MEMLOCK)

print(flush=True)
for line in sys.stdin:
    name, *arguments = ast.literal_eval(line)
    try:
        print(repr(globals()[name](*arguments) or "ok"), flush=True)
    except OSError as error:
        print(repr(errno.errorcode[error.errno]), flush=True)
"""


class Prober:
    """Answers are "ok", or an errno's name: EPERM means that the cgroup refused."""

    def __init__(self, variables=None):
        self.process = subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", PROGRAM],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=variables,
        )
        self.pid = self.process.pid
        self.process.stdout.readline()

    def ask(self, *call):
        call = tuple(os.fspath(part) if isinstance(part, os.PathLike) else part for part in call)
        print(repr(call), file=self.process.stdin, flush=True)
        return ast.literal_eval(self.process.stdout.readline())

    def access(self, path, mode=os.R_OK | os.W_OK):
        return self.ask("access", path, mode)

    def opens(self, machine):
        """The names of a stand-in machine's nodes that it may open. The cgroup refused the rest."""
        dev = machine.root / "dev"
        nodes = [path for path in dev.rglob("*") if path.is_char_device() and not path.is_symlink()]
        answers = {str(path.relative_to(dev)): self.access(path) for path in nodes}
        assert set(answers.values()) <= {"ok", "EPERM"}, answers
        return {name for name, answer in answers.items() if answer == "ok"}

    def end(self):
        self.process.kill()
        self.process.wait()
        self.process.stdout.close()
        with contextlib.suppress(BrokenPipeError):
            self.process.stdin.close()
