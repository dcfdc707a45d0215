"""Slurm: what the SPANK plugin and the Prolog and Epilog scripts call.

    prolog [JOB_GRES]                        lease; the plugin names its way to the controller
    step JOB_GRES JOB UID KIND PID RDMA      confine the step of slurmstepd PID
    task QUESTION                            one task's variables
    epilog                                   release

Slurm drains the node when a prolog or an epilog fails, so they fail only for the node's faults.
"""
