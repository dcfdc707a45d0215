"""A Torque job, and how to tell its runs and its end from what pbs_mom has."""

from __future__ import annotations

import time

from cgdev.schedulers.lifecycle import BatchJob
from cgdev.schedulers.torque import mom
from cgdev.state.lease import Lease
from cgdev.system import processes

NAME = "torque"
# A sister saves its job file only after its prologues. Another prologue can overlap with those
# for as long as the wrapper lets it run, which is half of this.
JOB_FILE_SECONDS = 120


class TorqueJob(BatchJob):
    scheduler, variable = NAME, "PBS_JOBID"


def is_forgotten(mom_priv: str, lease: Lease) -> bool:
    if lease.keeper:
        may_be_over = processes.is_gone(lease.keeper)
    else:
        may_be_over = time.time() - lease.granted > JOB_FILE_SECONDS
    # An ending lease has had its release, and no prologue waits for its survivors again.
    return may_be_over and not lease.ending and not mom.has_job(mom_priv, lease.job)
