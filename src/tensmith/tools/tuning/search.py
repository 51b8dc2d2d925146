"""The search.

A kernel alone in a loop would find its weights in cache, which it never does in a real run. So each trial is
the whole model, with one candidate for every kernel at once, and the profile tells the kernels apart.
Candidates change one choice of a kernel's best so far, in the order that its template ranks them.
"""

import tempfile
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import BinaryIO, TypeAlias

from tensmith.api.tuning_records import Record, best_records, cpu_of
from tensmith.base.target import Target
from tensmith.compiler.kernels.choices import Tuning
from tensmith.compiler.observer import Observer
from tensmith.tools.tuning.trials import WHOLE, Ratios, Trials

LEAST_SHARE = 0.005  # of the run; a smaller kernel is not worth a trial's compile time
LEAST_FURTHER_GAIN = 0.01

Batch: TypeAlias = dict[str, dict[str, str]]  # one candidate for each of some kernels, by key


class _Offers(Observer):
    def __init__(self) -> None:
        self.names: dict[str, str] = {}
        self.options: dict[str, dict[str, Sequence[str]]] = {}

    def offered(self, kernel: str, key: str, options: Mapping[str, Sequence[str]]) -> None:
        self.names[key] = kernel
        known = self.options.setdefault(key, {})
        known.update({name: each for name, each in options.items() if name not in known})


@dataclass(frozen=True)
class Outcome:
    trials: int
    improved: list[Record]
    speed_up: float  # of the whole model, in a last race of its own
    exhausted: bool


class Search:
    def __init__(
        self,
        build: Callable[[Tuning, BinaryIO, Observer], None],
        target: Target,
        trials: Trials,
        records: list[Record],
        save: Callable[[Sequence[Record]], None],
    ) -> None:
        """`records` are those of earlier searches. `save` is given them all after each trial."""
        self._build, self._trials, self._records, self._save = build, trials, records, save
        self._cpu, self._offers = cpu_of(target), _Offers()

    def run(self, seconds: float, progress: Callable[[float, int], None]) -> Outcome:
        """`progress` is told the seconds spent and how many kernels have improved."""
        start, count, longest = time.monotonic(), 0, 0.0
        with tempfile.TemporaryDirectory(prefix="tensmith-tune-") as folder:
            times = self._trials.start(self._compile({}, Path(folder, "default.tsm")))
            keys = [
                key for key, name in self._offers.names.items() if times[name] >= LEAST_SHARE * times[WHOLE]
            ]
            candidate, suspects = Path(folder, "candidate.tsm"), deque[Batch]()
            # Time is kept for one more trial, and for the last race.
            while time.monotonic() - start + 2 * longest < seconds or not count:
                batch = suspects.popleft() if suspects else self._next_batch(keys)
                if not batch:
                    break
                began = time.monotonic()
                suspects.extend(self._try(batch, candidate))
                count, longest = count + 1, max(longest, time.monotonic() - began)
                progress(time.monotonic() - start, len(self._best()))
            speed_up = self._confirm(candidate)
        return Outcome(count, list(self._best().values()), speed_up, not self._next_batch(keys))

    def _compile(self, tuning: Tuning, path: Path) -> Path:
        with open(path, "wb") as file:
            self._build(tuning, file, self._offers)
        return path

    def _race(self, batch: Batch, path: Path) -> dict[str, Ratios] | None:
        try:
            self._compile(batch, path)
        except OSError:
            raise
        except Exception:  # the default compiled, so a candidate is to blame
            return None
        return self._trials.race(path)

    def _best(self) -> dict[str, Record]:
        return {
            key: record for key, record in best_records(self._records).items() if key in self._offers.names
        }

    def _next_batch(self, keys: Sequence[str]) -> Batch:
        best, batch = self._best(), {}
        for key in keys:
            base = best[key].choices if key in best else {}
            tried = [record.choices for record in self._records if record.kernel == key]
            ranked = sorted(
                (rank, place, name, option)
                for place, (name, options) in enumerate(self._offers.options[key].items())
                for rank, option in enumerate(options[1:])
            )
            candidates = (base | {name: option} for _, _, name, option in ranked)
            if (choices := next((each for each in candidates if each not in tried), None)) is not None:
                batch[key] = choices
        return batch

    def _try(self, batch: Batch, path: Path) -> list[Batch]:
        """Record a trial. If it fails, give the halves to try, until the guilty candidate is alone."""
        ratios = self._race(batch, path)
        if ratios is None and len(batch) > 1:
            items = list(batch.items())
            return [dict(items[::2]), dict(items[1::2])]
        best = self._best()
        for key, choices in batch.items():
            name = self._offers.names[key]
            own = None if ratios is None else ratios[name]
            ratio, kept = (None, False) if own is None else (round(own.median, 4), own.beats_noise)
            if ratio is not None and key in best:
                kept &= ratio <= (best[key].ratio or 1) - LEAST_FURTHER_GAIN
            self._records.append(Record(self._cpu, key, name, choices, ratio, kept))
        self._save(self._records)
        return []

    def _confirm(self, path: Path) -> float:
        """Race the winners again, since the best of many trials is partly luck, and drop those that fail."""
        best = self._best()
        if not best:
            return 1.0
        ratios = self._race({key: record.choices for key, record in best.items()}, path)
        faster = ratios if ratios is not None and ratios[WHOLE].median < 1 else {}
        winners = {name for name, each in faster.items() if each.median < 1}
        confirmed = [record for record in best.values() if self._offers.names[record.kernel] in winners]
        self._records[:] = [
            replace(record, kept=False) if record.kernel in best and record not in confirmed else record
            for record in self._records
        ]
        self._save(self._records)
        return 1 / faster[WHOLE].median if confirmed else 1.0
