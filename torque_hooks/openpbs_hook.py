"""The OpenPBS hook: it tells cgdev of each event, and carries out the answer.

@SIGNATURE@. PBS runs this in its own Python, which may be as old as 3.6 and has only the
standard library. Nothing here may crash, so all that touches hardware runs in a child process.
"""

import fcntl
import json
import os
import re
import resource
import signal
import subprocess

import pbs

COMMAND = ["@COMMAND@"]
# Below PBS's default alarm of 30 s, so that the log says what took too long.
SECONDS = 25
EVENTS = {
    pbs.EXECJOB_BEGIN: "begin",
    pbs.EXECJOB_LAUNCH: "launch",
    pbs.EXECJOB_ATTACH: "attach",
    pbs.EXECJOB_END: "end",
    pbs.EXECJOB_ABORT: "end",
    pbs.EXECHOST_STARTUP: "startup",
    pbs.EXECHOST_PERIODIC: "periodic",
}


class RefusalError(Exception):
    """The event must not go ahead."""


def main():
    # PBS takes sys.exit(1) for consent, so every failure has to become a rejection.
    event = pbs.event()
    try:
        name = EVENTS.get(event.type)
        if name == "launch":
            launch(event)
        elif name == "attach":
            ask(name, dict(about_job(event.job), pid=int(event.pid)))
        elif name == "begin":
            ask(name, about_job(event.job))
        elif name == "end":
            ask(name, {"job": str(event.job.id), "hook": os.getpid()})
        elif name:
            publish(event, name)
    except RefusalError as refusal:
        event.reject(f"cgdev: {refusal}")
    except Exception as error:
        event.reject(f"cgdev: the hook failed: {error!r}")
    else:
        event.accept()


def about_job(job):
    chunks = []
    for chunk in job.exec_vnode.chunks:
        # This is no dict: `in` is true of every resource that the server knows.
        given = chunk.chunk_resources
        names = set(given.keys())
        counts = [int(given[name] or 0) if name in names else 0 for name in ("ngpus", "nnpus")]
        chunks.append([str(chunk.vnode_name), *counts])
    node = str(pbs.get_local_nodename())
    return {"job": str(job.id), "user": str(job.euser), "node": node, "chunks": chunks}


def launch(event):
    """The parent is the process that is about to become the job's shell, or one of its tasks."""
    parent = os.getppid()
    pipe = tie_to_this_process(parent)
    try:
        lift_own_limits()
        rdma = event.env.get("CGDEV_RDMA") == "1"
        adapters = str(event.env.get("UCX_NET_DEVICES") or "").replace("\\", "")
        answer = ask("launch", dict(about_job(event.job), pid=parent, rdma=rdma, adapters=adapters))
        for name, value in answer.get("defaults", {}).items():
            if event.env.get(name) is None:
                event.env[name] = escape(value)
        for name, value in answer.get("forced", {}).items():
            if value is None:
                event.env.pop(name, None)
            else:
                event.env[name] = escape(value)
    except RefusalError as refusal:
        # A rejection reaches only the daemon's log. This is the job's own standard error.
        os.write(2, f"cgdev: {refusal}\n".encode("utf-8", "replace"))
        raise
    finally:
        for end in pipe:
            fcntl.fcntl(end, fcntl.F_SETFL, 0)


def tie_to_this_process(pid):
    """Have the kernel kill `pid` if this process dies while the pipe returned has O_ASYNC.

    PBS starts a job whose launch hook was killed. But a dying process closes its files before
    its parent can learn of the death, and closing one end of a pipe signals the other's owner.
    """
    pipe = os.pipe()
    for end in pipe:
        fcntl.fcntl(end, fcntl.F_SETOWN, pid)
        fcntl.fcntl(end, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(end, fcntl.F_SETFL, os.O_ASYNC)
    return pipe


def lift_own_limits():
    """A launch hook inherits the limits that the job's owner chose. The job keeps them."""
    for name in ("AS", "CPU", "DATA", "FSIZE"):
        try:
            resource.setrlimit(getattr(resource, "RLIMIT_" + name), (resource.RLIM_INFINITY,) * 2)
        except (OSError, ValueError):
            continue  # If cgdev then runs into the limit, the launch is refused.


def escape(value):
    """PBS joins the variables with commas, and splits them again."""
    if "\\," in value:
        raise RefusalError(f"PBS would cut the value {value!r} at the backslash and comma")
    return re.sub(r"""[\\,'"]""", r"\\\g<0>", value)


def publish(event, name):
    call = {"hook": os.getpid()}
    if name == "periodic":
        call["jobs"] = [str(job) for job in event.job_list]
    counts = ask(name, call).get("counts", {})
    node = str(pbs.get_local_nodename())
    # Where the site has split the host into vnodes, it has shared out the devices too.
    if list(event.vnode_list.keys()) != [node]:
        return
    available = event.vnode_list[node].resources_available
    published = set(available.keys())
    for kind, count in counts.items():
        # Every value that is set goes to the server, from every host.
        if kind in published and available[kind] == count:
            continue
        try:
            available[kind] = count
        except Exception as error:
            # A site with no NPUs need not define the resource.
            if count:
                log(f"cannot publish {kind}={count}; is the resource defined? {error!r}")


def ask(name, call):
    """Run cgdev, and return its answer: JSON objects, one to a line, taken together."""
    status, output, remarks = run(name, call)
    answer = {}
    for line in output.decode("utf-8", "replace").splitlines():
        try:
            answer.update(json.loads(line))
        except (ValueError, TypeError):
            continue  # Vendors' libraries print to standard output too.
    for remark in remarks:
        log(remark)
    if status == 0 and answer.get("done"):
        return answer
    reason = answer.get("refusal")
    if reason is None:
        reason = f"{name} failed: {describe(status)}" + "".join(f": {r}" for r in remarks[-1:])
        report = {"job": call.get("job", "-"), "user": call.get("user"), "reason": reason}
        # A node that rejects a begin gets no end event, so what was done has to be undone now.
        run("crash", dict(report, undo=name == "begin"))
    if not answer.get("audit"):
        raise RefusalError(reason)
    log(f"audit mode, so the job goes on: {reason}")
    return {}


def run(name, call):
    """The status (None after a time-out), the output, and the lines of standard error."""
    words = [word.encode("utf-8", "surrogateescape") for word in COMMAND]
    try:
        # No stream is inherited: the batch shell reads its script from this standard input.
        done = subprocess.run(  # noqa: UP022 (3.6 has no capture_output)
            [*words, "hook", "openpbs", name],
            input=json.dumps(call).encode(),
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            timeout=SECONDS,
            check=False,
        )
    except subprocess.TimeoutExpired as expired:
        return None, expired.output or b"", []
    except OSError as error:
        raise RefusalError(f"cannot run {COMMAND[0]}: {error.strerror}") from None
    lines = done.stderr.decode("utf-8", "replace").splitlines()
    return done.returncode, done.stdout, [re.sub("^cgdev: ", "", line) for line in lines]


def describe(status):
    if status is None:
        return f"no answer in {SECONDS} s"
    return f"killed by signal {-status}" if status < 0 else f"exit status {status}"


def log(message):
    pbs.logmsg(pbs.EVENT_DEBUG, f"cgdev: {message}")


main()
