"""Reads a request's constraint once for all its sequences, since a large one is slow to read."""

import threading
from collections import deque
from dataclasses import replace
from functools import cached_property
from typing import Any

from corellm.sampling_params import SamplingParams
from corellm_guided import _params
from corellm_guided._constraint import Constraint, constraint_of
from corellm_guided._options import Defaults

_KEPT = 16


def given_in(params: SamplingParams) -> Any:
    """The value of whichever field the request has set, or None."""
    older, newer = vars(params)["guided_decoding"], vars(params)["structured_outputs"]
    if older is not None and newer is not None:
        raise ValueError("Set either guided_decoding or structured_outputs, not both.")
    return newer if older is None else older


class Reading:
    def __init__(self, given: Any, defaults: Defaults) -> None:
        self.settings, self._defaults = _params.read(given), defaults
        self._constraint: Constraint | None = None

    @property
    def constraint(self) -> Constraint:
        """This is built on first use, since an answer that was cut off never needs it.

        In Python 3.11, `cached_property` would make all threads take turns at building theirs.
        """
        if self._constraint is None:
            self._constraint = constraint_of(self.settings, self._defaults)
        return self._constraint

    @cached_property
    def starts_text(self) -> bool | None:
        return _params.starts_text(self.settings)

    @cached_property
    def thought_call(self) -> Constraint:
        one_call = replace(self.settings, structural_tag=self.settings.thought_call)
        return constraint_of(one_call, self._defaults)


class Readings:
    """The latest ones. Any thread may call it."""

    def __init__(self, defaults: Defaults) -> None:
        self._defaults, self._lock = defaults, threading.Lock()
        self._latest: deque[tuple[object, Reading]] = deque(maxlen=_KEPT)

    def of(self, params: SamplingParams) -> Reading:
        # The user may change an object between two calls, so the key must be the engine's own. It
        # copies a dict once for each call, and the params once for each prompt.
        given = given_in(params)
        key = given if isinstance(given, dict) else params
        with self._lock:
            reading = next((one for owner, one in self._latest if owner is key), None)
        if reading is None:
            reading = Reading(given, self._defaults)
            with self._lock:
                self._latest.appendleft((key, reading))
        return reading
