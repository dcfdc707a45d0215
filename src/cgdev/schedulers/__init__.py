"""A scheduler's hook call becomes a request here.

Each scheduler is a module or package with two entry points, kept apart so that a job's start
imports only the first:

    hook(site, words) -> exit status         in the module itself
    plan(command, directory) -> Installation in its `setup` submodule
"""

NAMES = ("torque", "openpbs", "slurm")
