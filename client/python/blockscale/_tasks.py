"""Running a call's bands on several threads, and cancelling them all."""

import contextlib
import contextvars
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


class Cancelled(BaseException):
    """Unwinds the threads of a cancelled call. It never reaches the caller."""


class Scope:
    """The RPCs of one call."""

    def __init__(self) -> None:
        self._cancelled = threading.Event()
        self._futures: set[Any] = set()

    def cancel(self) -> None:
        self._cancelled.set()
        for future in self._futures.copy():
            future.cancel()

    def pause(self, seconds: float) -> None:
        if self._cancelled.wait(seconds):
            raise Cancelled

    def wait_for(self, future: Any) -> None:
        self._futures.add(future)
        try:
            if not self._cancelled.is_set():
                future.code()
        finally:
            future.cancel()
            self._futures.remove(future)
        if future.cancelled():
            raise Cancelled


# None where nothing but a signal, in the thread itself, can end a call early.
current_scope = contextvars.ContextVar[Scope | None]("scope", default=None)
_in_task = contextvars.ContextVar("in_task", default=False)


@contextlib.contextmanager
def within(scope: Scope | None) -> Iterator[None]:
    token = current_scope.set(scope)
    try:
        yield
    finally:
        current_scope.reset(token)


def run_all(task: Callable[[Item], Result], items: Sequence[Item], threads: int) -> list[Result]:
    """Raises the first item's error. When it returns or raises, no task is running.

    A task may run loops of its own, which are serial.
    """
    if len(items) <= 1 or threads <= 1 or _in_task.get():
        return [task(item) for item in items]
    results: list[Any] = [None] * len(items)
    failures: dict[int, BaseException] = {}
    indices = iter(range(len(items)))
    scope = current_scope.get() or Scope()
    lock = threading.Condition()
    running = 0

    def work() -> None:
        nonlocal running
        current_scope.set(scope)
        _in_task.set(True)
        while True:
            with lock:
                if failures or (index := next(indices, None)) is None:
                    lock.notify()
                    return
                running += 1
            try:
                results[index] = task(items[index])
            except BaseException as error:
                failures[index] = error
            with lock:
                running -= 1

    helpers = [threading.Thread(target=work, daemon=True) for _ in items[:threads]]
    try:
        for helper in helpers:
            helper.start()
        for helper in helpers:
            helper.join()
    except BaseException as interruption:
        # An interrupted join may leave a thread marked as ended, so tasks are counted instead.
        failures[-1] = interruption
        scope.cancel()
        with lock:
            lock.wait_for(lambda: running == 0)
    try:
        if failures:
            raise failures[min(failures)]
    finally:
        failures.clear()  # A cycle through the traceback would keep the tensors alive.
    return results
