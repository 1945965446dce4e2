"""Whether a waiting request may join those that are denoising, and share their fetches."""

from collections.abc import Sequence
from typing import NamedTuple, Self

from sglang_chunkflow.planning.forecast import StepTimes
from sglang_chunkflow.settings import Settings

# The most requests that `auto` runs together.
AUTO_REQUESTS = 8
# Sharing pays while compute is less than this share of the time. A second request doubles the
# first one's steps, and later ones add ever less, so it must gain more than they.
_FIRST_PAYS, _MORE_PAYS = 0.85, 0.9
# Compute hides a fetch of up to this share of its time.
_HIDDEN = 0.85
# Encoders get the DiT's room by quarters of their size, so that noise in a timing moves no weights.
_ENCODER_PARTS = 4
# A step that waited for more than this share of its time went at the pace of its fetches.
_WAITED = 0.1
# After memory could not hold some requests, this many go by before as much is tried again.
CROWDED_REQUESTS = 32


class LinkTimes(NamedTuple):
    """The link's time for a step's plan, and for what could change places with its residents."""

    step_ms: float
    # All of the encoders, and as many bytes as the plan has left room for.
    encoders_ms: float = 0
    room_ms: float = 0

    @classmethod
    def of(cls, bytes_per_s: float, *nbytes: int) -> Self:
        return cls(*(1e3 * each / bytes_per_s for each in nbytes))


class Waiting(NamedTuple):
    """What is at the head of the queue."""

    pixels: int
    # 0 if they are not known.
    steps: int = 0
    is_last: bool = False


class _Pace(NamedTuple):
    """What the latest steady step says of any other."""

    # For the weights that memory has no room for, however it is divided, and for the encoders'.
    fetch_ms: float
    encoders_ms: float
    unpack_ms: float
    ms_per_pixel: float


class Admission:
    """The rule of `--chunkflow-concurrency`. A request counts by the pixels of all its passes."""

    def __init__(self, settings: Settings) -> None:
        self._limit = settings.concurrency
        self._pace: _Pace | None = None
        self._crowded_pixels = self._crowded_requests = 0

    def admits(self, running: Sequence[int], waiting: Waiting) -> bool:
        """The last in the queue may be one too many, as it alone would wait for all the others."""
        if len(running) >= (self._limit or AUTO_REQUESTS):
            return False
        if self._crowded_requests and sum(running) + waiting.pixels >= self._crowded_pixels:
            return False
        if self._limit is not None or self._pays(running, waiting):
            return True
        return waiting.is_last and len(running) > 1 and self._pays(running[:-1], waiting)

    def encoders_room_ms(self, pixels: int, fullest: LinkTimes) -> float:
        """What a shared step's plan should leave to encoders, or 0 if it is to take all that fits.

        Such a step can hide a longer fetch, whereas every request waits for the encoders'.
        """
        if not (self._pace and (part_ms := fullest.encoders_ms / _ENCODER_PARTS)):
            return 0
        parts = max(0, _HIDDEN * pixels * self._pace.ms_per_pixel - fullest.step_ms) // part_ms
        return parts and min(fullest.encoders_ms, fullest.room_ms + parts * part_ms)

    def learn(self, step: StepTimes, pixels: int, link: LinkTimes) -> None:
        # A disk may have been slower than the link.
        own_ms = step.step_ms if step.wait_ms > _WAITED * step.step_ms else link.step_ms
        fetch_ms = max(0, own_ms + link.encoders_ms - link.room_ms)
        compute_ms = step.step_ms - step.wait_ms - step.unpack_ms
        self._pace = _Pace(fetch_ms, link.encoders_ms, step.unpack_ms, compute_ms / max(1, pixels))

    def note_no_room(self, pixels: int) -> None:
        self._crowded_pixels, self._crowded_requests = pixels, CROWDED_REQUESTS

    def end_request(self) -> None:
        self._crowded_requests = max(0, self._crowded_requests - 1)

    def _pays(self, running: Sequence[int], waiting: Waiting) -> bool:
        """Where compute is the limit, sharing would only delay those that came first."""
        if (pace := self._pace) is None:
            return False
        compute_ms = max(sum(running), waiting.pixels) * pace.ms_per_pixel
        step_ms = max(compute_ms + pace.unpack_ms, pace.fetch_ms - pace.encoders_ms)
        if waiting.steps:  # Each request waits once for the encoders' weights that have no room.
            encoding_ms = min(pace.encoders_ms, max(0, pace.fetch_ms - _HIDDEN * compute_ms))
            step_ms += len(running) * encoding_ms / waiting.steps
        return compute_ms < (_MORE_PAYS if running[1:] else _FIRST_PAYS) * step_ms
