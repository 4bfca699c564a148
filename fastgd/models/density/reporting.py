"""The progress of EM, as a progress bar or as lines of text."""

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from fastgd.backends.progress import track_progress

IterationCallback = Callable[[int, float], object]  # takes the iteration, and the change of the lower bound


class Reporter(NamedTuple):
    """`verbose` is True for progress bars, 1 for text, and 2 or more for text with times and changes."""

    verbose: int = 0
    interval: int = 10  # the number of iterations between two lines

    def track_run(self, description: str) -> contextlib.AbstractContextManager[IterationCallback | None]:
        """Return a context manager for one run of EM, which yields the callback for its iterations or None."""
        return self._open_report(description) if self.verbose else contextlib.nullcontext()

    @contextlib.contextmanager
    def _open_report(self, description: str) -> Iterator[IterationCallback]:
        if self.verbose is True:
            with track_progress(True, None, "steps") as advance:
                yield lambda iteration, change: advance(1)
            return
        start_time = time.perf_counter()

        def print_iteration(iteration: int, change: float) -> None:
            if iteration % self.interval == 0:
                details = f": {time.perf_counter() - start_time:.3f} s, lower bound change {change:.5f}"
                print(f"  Iteration {iteration}{details if self.verbose > 1 else ''}", flush=True)

        print(description, flush=True)
        yield print_iteration
