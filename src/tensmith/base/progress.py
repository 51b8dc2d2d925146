"""Progress bars on stderr, which vanish when they stop. This imports rich, which is slow to import."""

from rich.console import Console
from rich.progress import BarColumn, Progress, ProgressColumn, TextColumn


def progress_display(*figures: ProgressColumn) -> Progress:
    columns = TextColumn("{task.description}", markup=False), BarColumn(), *figures
    return Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False)
