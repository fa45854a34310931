"""Cancellations that came while a task waited for an outcome that it had received before."""

import asyncio
from typing import Any

Task = asyncio.Task[Any]


class PutOff:
    """Each arrives once its task starts new work, or waits for anything but a replayed outcome.

    A timeout whose block has ended by then has withdrawn its cancellation.
    """

    def __init__(self) -> None:
        self._requests: dict[Task, int] = {}
        """What `Task.cancelling` gave."""
        self._due: dict[Task, asyncio.Handle] = {}

    def add(self) -> None:
        if task := asyncio.current_task():
            self._requests.setdefault(task, task.cancelling())

    def enter_operation(self) -> None:
        if self._due and (task := asyncio.current_task()) and task in self._due:
            self._due.pop(task).cancel()

    def leave_operation(self) -> None:
        if self._requests and (task := asyncio.current_task()) and task in self._requests:
            self._due[task] = task.get_loop().call_soon(self._cancel_again, task)

    def raise_if_any(self) -> None:
        if self._requests and (task := asyncio.current_task()) and self._take(task):
            raise asyncio.CancelledError

    def _cancel_again(self, task: Task) -> None:
        self._due.pop(task, None)
        if self._take(task) and not task.done():
            task.uncancel()  # it is still one request
            task.cancel()

    def _take(self, task: Task) -> bool:
        return task in self._requests and self._requests.pop(task) <= task.cancelling()
