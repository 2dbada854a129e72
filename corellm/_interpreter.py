"""Settings of Python itself that keep the host's pauses short."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager

# A step makes a few objects for each request, which need no collection since they soon go. A full
# collection scans every object, torch's included, and holds up each request for some tenths of a
# second. With these thresholds it comes after millions of new objects, not tens of thousands.
_THRESHOLDS = 10_000, 10, 100


@contextmanager
def rare_collections() -> Iterator[None]:
    """For a call in the user's process, whose settings are put back afterwards."""
    old = gc.get_threshold()
    raised = tuple(map(max, old, _THRESHOLDS)) if old[0] else old  # A zero turns collection off.
    gc.set_threshold(*raised)
    try:
        yield
    finally:
        # If they were high already, another call may have raised them, and will put them back.
        if raised != old and gc.get_threshold() == raised:
            gc.set_threshold(*old)


@contextmanager
def no_collections() -> Iterator[None]:
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def tune_for_serving() -> None:
    """For a process of our own, once it has started up."""
    gc.freeze()
    gc.set_threshold(*_THRESHOLDS)
    # The step loop and the event loop give up the interpreter's lock many times in a step. Beside a
    # busy thread, they wait this long each time to get it back.
    sys.setswitchinterval(0.0002)
