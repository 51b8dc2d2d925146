"""Shows a compilation's progress on a terminal."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from rich.progress import TaskProgressColumn, TimeElapsedColumn

from tensmith.base.progress import progress_display
from tensmith.compiler.observer import Observer


class _Bar(Observer):
    def __init__(self, delay: float) -> None:
        self.display = progress_display(TaskProgressColumn(), TimeElapsedColumn())
        self._stage, self._due = "", time.monotonic() + delay

    def progress(self, stage: str, done: int, total: int) -> None:
        if stage != self._stage:
            self._stage = stage
            for task in self.display.task_ids:
                self.display.remove_task(task)
            self.display.add_task(stage, total=total)
        self.display.update(self.display.task_ids[0], completed=done, total=total)
        if not self.display.live.is_started and time.monotonic() >= self._due:
            self.display.start()


@contextmanager
def progress_bar(delay: float = 0.0) -> Iterator[Observer]:
    """The bar appears at the first step that ends after `delay` seconds."""
    bar = _Bar(delay)
    try:
        yield bar
    finally:
        if bar.display.live.is_started:
            bar.display.stop()
