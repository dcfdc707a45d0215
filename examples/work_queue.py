"""A small scheduler: runs shell commands in order, side by side, each on GPUs of its own.

sudo python examples/work_queue.py alice '2:python train.py' '1:python evaluate.py'
"""

import asyncio
import contextlib
import os
import sys
from collections.abc import AsyncIterator

import cgdev

# Other programs use the node too, and do not tell this one when they free a GPU.
RETRY_SECONDS = 1.0


class WorkQueue:
    def __init__(self, node: cgdev.Node, user: str) -> None:
        self._node, self._user = node, user
        self._head = asyncio.Lock()
        self._freed = asyncio.Event()

    async def run(self, name: str, gpus: int, command: str) -> int:
        """Wait for the GPUs, and return the command's status. To cancel it ends the job."""
        async with self._lease(name, gpus) as job:
            child = await asyncio.to_thread(job.popen, command, shell=True, user=self._user)
            # To wait in a thread for each job would use up those that the releases need.
            while (status := child.poll()) is None:
                await asyncio.sleep(0.05)
            return status

    @contextlib.asynccontextmanager
    async def _lease(self, name: str, gpus: int) -> AsyncIterator[cgdev.Job]:
        # Only the first in line asks, so that small jobs do not starve a large one.
        async with self._head:
            while (job := await self._try_grant(name, gpus)) is None:
                with contextlib.suppress(asyncio.TimeoutError):
                    await asyncio.wait_for(self._freed.wait(), RETRY_SECONDS)
        try:
            yield job
        finally:
            await asyncio.to_thread(job.release)
            self._freed.set()

    async def _try_grant(self, name: str, gpus: int) -> "cgdev.Job | None":
        self._freed.clear()
        # With a keeper, the lease ends even if this program is killed.
        grant = asyncio.ensure_future(
            asyncio.to_thread(
                self._node.grant, name, gpus=gpus, user=self._user, keeper=os.getpid()
            )
        )
        try:
            return await asyncio.shield(grant)
        except cgdev.BusyError:
            return None
        except asyncio.CancelledError:
            with contextlib.suppress(cgdev.CgdevError):
                await asyncio.to_thread((await grant).release)
            raise


async def main(user: str, *tasks: str) -> int:
    queue = WorkQueue(cgdev.Node(), user)

    async def run(number: int, task: str) -> int:
        gpus, _, command = task.partition(":")
        try:
            return await queue.run(f"queue-{os.getpid()}-{number}", int(gpus), command)
        except (cgdev.CgdevError, ValueError) as error:
            print(f"{task}: {error}", file=sys.stderr)
            return 1

    return int(any(await asyncio.gather(*(run(*each) for each in enumerate(tasks)))))


if __name__ == "__main__":
    sys.exit(asyncio.run(main(*sys.argv[1:])) if sys.argv[2:] else __doc__)
