"""Recursion with no depth limit: a task is a generator that yields the tasks whose results it needs."""

from collections.abc import Generator
from typing import Any, TypeAlias, TypeVar

T = TypeVar("T")
Task: TypeAlias = Generator[Any, Any, T]


def finish(task: Task[T]) -> T:
    """Run `task` and give its result. An exception abandons every task that waits; none can catch it."""
    stack: list[Task[Any]] = [task]
    result: Any = None
    try:
        while stack:
            try:
                stack.append(stack[-1].send(result))
                result = None
            except StopIteration as stop:
                stack.pop()
                result = stop.value
    finally:
        while stack:  # or a traceback would keep all of their values
            stack.pop().close()
    return result  # type: ignore[no-any-return]
