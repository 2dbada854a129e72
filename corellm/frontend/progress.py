"""What a terminal needs during a long call: a progress bar, and a safe Ctrl-C."""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from tqdm.auto import tqdm


class _Bar(tqdm):  # type: ignore[type-arg]
    monitor_interval = 0  # tqdm would otherwise leave a thread running


class Progress:
    """Counts finished prompts, and shows tokens per second. `style` is `generate`'s `use_tqdm`."""

    def __init__(self, total: int, style: bool | Callable[..., Any]) -> None:
        make = style if callable(style) else _Bar
        self._bar = make(total=total, desc="Prompts", unit="prompt") if style else None
        self._began = self._shown = time.monotonic()
        self.input_tokens = self.output_tokens = 0

    def update(self, finished: int) -> None:
        now = time.monotonic()
        if self._bar is not None and (finished or now > self._shown + 0.25):
            self._shown, seconds = now, max(now - self._began, 1e-9)
            rates = self.input_tokens / seconds, self.output_tokens / seconds
            text = "input {:.0f} tokens/s, output {:.0f} tokens/s".format(*rates)
            self._bar.set_postfix_str(text, refresh=not finished)
            self._bar.update(finished)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()


@contextmanager
def interrupts_between_steps() -> Iterator[Callable[[], None]]:
    """Hold back a first Ctrl-C until the function that this yields is called."""
    pressed: list[bool] = []

    def hold(*_: object) -> None:
        if pressed:
            raise KeyboardInterrupt
        pressed.append(True)

    def allow() -> None:
        if pressed:
            raise KeyboardInterrupt

    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield allow
        return
    signal.signal(signal.SIGINT, hold)
    try:
        yield allow
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    allow()
