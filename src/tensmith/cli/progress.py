"""Shows a compilation's progress on a terminal."""

from collections.abc import Iterator
from contextlib import contextmanager

from rich.progress import TaskProgressColumn, TimeElapsedColumn

from tensmith.base.progress import progress_display
from tensmith.compiler.observer import Observer


class _Bar(Observer):
    def __init__(self) -> None:
        self.display = progress_display(TaskProgressColumn(), TimeElapsedColumn())
        self._stage = ""

    def progress(self, stage: str, done: int, total: int) -> None:
        if stage != self._stage:
            self._stage = stage
            for task in self.display.task_ids:
                self.display.remove_task(task)
            self.display.add_task(stage, total=total)
        self.display.update(self.display.task_ids[0], completed=done, total=total)


@contextmanager
def progress_bar() -> Iterator[Observer]:
    bar = _Bar()
    with bar.display:
        yield bar
