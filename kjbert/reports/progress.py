"""Shows how far training has come: a bar on a terminal or in a notebook, plain lines elsewhere."""

import logging
import os
import sys
import time
from collections import deque
from contextlib import ExitStack
from typing import Any

from kjbert.wording import duration

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_LINES = 30.0  # at most, where there is no bar


def _on_a_terminal() -> bool:
    """Return whether stderr is a terminal with a size. Some containers' terminals have none."""
    try:
        return min(os.get_terminal_size(sys.stderr.fileno())) > 0
    except (AttributeError, OSError, ValueError):
        return False


class ProgressDisplay(ExitStack):
    """Shows the progress towards `total` steps while it is open as a context manager."""

    def __init__(self, total: int, done: int) -> None:
        super().__init__()
        self._total, self._done = total, done
        self._recent: deque[tuple[float, int, float]] = deque(maxlen=50)
        self._first = done + 1
        self._logged_at = time.monotonic() - _SECONDS_BETWEEN_LINES + 3
        self._bar: Any = None

    def __enter__(self) -> "ProgressDisplay":
        # Jupyter, Colab and VS Code all run ipykernel, and nobody turns the log on there.
        if "ipykernel" in sys.modules or (_on_a_terminal() and log.isEnabledFor(logging.INFO)):
            from tqdm import tqdm

            layout = "{n}/{total} |{bar}| {desc}"
            bar = tqdm(total=self._total, initial=self._done, bar_format=layout, dynamic_ncols=True)
            self._bar = self.enter_context(bar)
            # A log line takes the bar's place, and the next step draws the bar below it.
            for handler in logging.getLogger("kjbert").handlers:
                handler.addFilter(self._clear)
                self.callback(handler.removeFilter, self._clear)
        return self

    def update(self, loss: float, tokens: int, seconds: float, loop_loss: float | None) -> None:
        """Count a step. `loop_loss` is given at the end of each `steps_per_loop` steps."""
        self._done += 1
        if self._done == self._first + 1:
            self._recent.clear()  # the first step also loads the programs
        self._recent.append((loss, tokens, seconds))
        if self._bar is not None:
            self._bar.set_description_str(self._status(None), refresh=False)
            self._bar.update()
        elif loop_loss is not None or time.monotonic() - self._logged_at >= _SECONDS_BETWEEN_LINES:
            log.info("Step %d/%d: %s", self._done, self._total, self._status(loop_loss))
            self._logged_at = time.monotonic()

    def _status(self, loss: float | None) -> str:
        losses, tokens, seconds = map(sum, zip(*self._recent, strict=True))
        steps = len(self._recent)
        left = duration(seconds / steps * (self._total - self._done))
        loss = losses / steps if loss is None else loss
        return f"loss {loss:.4f}, {tokens / seconds:,.0f} tokens/s, {left} left"

    def _clear(self, _record: logging.LogRecord) -> bool:
        self._bar.clear()
        return True
