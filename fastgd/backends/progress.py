"""Progress bars for long calls."""

import contextlib
import threading
from collections.abc import Callable, Iterator

ProgressCallback = Callable[[int], object]


def ignore_progress(count: int) -> None:
    """Ignore `count`. This is the no-op `ProgressCallback` for `verbose=False`."""


def track_progress(
    verbose: bool, total: int | None, unit: str = "rows"
) -> contextlib.AbstractContextManager[ProgressCallback]:
    """Return a context manager that yields a thread-safe callback, which advances a bar of `total` if `verbose`."""
    return _open_progress_bar(total, unit) if verbose else contextlib.nullcontext(ignore_progress)


@contextlib.contextmanager
def _open_progress_bar(total: int | None, unit: str) -> Iterator[ProgressCallback]:
    try:
        from tqdm.auto import tqdm
    except ImportError as error:
        raise ImportError("verbose=True needs tqdm. Install fastgd's `progress` extra.") from error

    lock = threading.Lock()
    with tqdm(total=total, unit=f" {unit}", unit_scale=(total or 0) > 9999) as bar:

        def update_bar(count: int) -> None:
            with lock:
                bar.update(count)

        yield update_bar
