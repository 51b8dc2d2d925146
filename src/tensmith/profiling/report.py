"""A profile, with each way to write it down."""

from typing import Self

from tensmith.base.errors import InputError
from tensmith.base.numbers import checked_count
from tensmith.profiling import storage, tables
from tensmith.profiling.comparison import Comparison
from tensmith.profiling.page.document import document, notebook_frame
from tensmith.profiling.records import Profile
from tensmith.profiling.timeline import trace_events


class Report(Profile):
    """Where the time of one run goes. It holds no resources, and outlives its model."""

    def table(self, *, grouped: bool = False, limit: int | None = None) -> str:
        """The `limit` slowest calls. `grouped` sums those that run the same kernel on the same shapes."""
        return tables.table(self, grouped, None if limit is None else checked_count(limit, "limit", least=0))

    def csv(self) -> str:
        """A row for each call in program order, and one for the time outside kernels."""
        return tables.csv(self)

    def json(self) -> str:
        """Everything, in the form that `from_json` reads."""
        return storage.to_json(self)

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        return storage.from_json(text, cls)

    def trace(self) -> str:
        """The median run for Perfetto or `chrome://tracing`, with a lane for each thread."""
        return trace_events(self)

    def html(self) -> str:
        """One page with the table, a timeline, a roofline plot and the arena's use."""
        return document(self)

    def compare(self, baseline: "Report") -> Comparison:
        """What changed from `baseline` to this report."""
        if not isinstance(baseline, Report):
            raise InputError(f"the baseline must be a Report, not of type {type(baseline).__name__}")
        return Comparison(baseline, self)

    def _repr_html_(self) -> str:
        return notebook_frame(self)

    def __str__(self) -> str:
        return self.table()

    def __repr__(self) -> str:
        return f"<tensmith Report of {self.name!r}: {self.total_us:,.1f} us in {len(self.calls)} calls>"
