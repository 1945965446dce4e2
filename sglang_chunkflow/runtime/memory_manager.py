"""The only code that applies a plan, or frees what ChunkFlow holds on the device."""

import logging
from collections.abc import Callable, Sequence
from functools import partial

import torch

from sglang_chunkflow.errors import ChunkFlowError
from sglang_chunkflow.fetch.fetcher import Fetcher
from sglang_chunkflow.fetch.model import ModelGroup
from sglang_chunkflow.planning.residency import Plan, bisect_plans
from sglang_chunkflow.runtime.encoders import EncoderStreamer
from sglang_chunkflow.runtime.rank_sync import RankSync
from sglang_chunkflow.runtime.request import ComponentRun
from sglang_chunkflow.units import format_size

logger = logging.getLogger(__name__)


class MemoryManager:
    """The owner of a rank's residents, buffers and text caches. The planner says how large.

    Encoders get the room that DiTs leave, since a DiT's resident saves a fetch in every step.
    """

    def __init__(
        self, fetcher: Fetcher, encoders: EncoderStreamer, sync: RankSync, *, wants_cache: bool
    ) -> None:
        # The latest run's plan, and the residents of other groups that stayed beside it.
        self.plan: Plan | None = None
        self.bytes_beside = 0
        # What that plan left to other groups and to encoders.
        self.room_beside = 0
        self._fetcher, self._residents, self._sync = fetcher, fetcher.residents, sync
        self._encoders, self._wants_cache = encoders, wants_cache
        # Whether `preload` may have left residents on disk, and how many blocks have them since.
        self._is_preloading, self._preloaded_blocks = False, 0
        self._logged: dict[ModelGroup, Plan] = {}

    @property
    def holds_residents(self) -> bool:
        return bool(self._residents.nbytes or self._encoders.resident_bytes)

    def reach_bytes(self) -> int:
        """What would be free if ChunkFlow held nothing."""
        held = self._fetcher.held_bytes + self._encoders.fetcher.held_bytes
        return self._fetcher.copy_stream.device.free_bytes() + held

    def expect(self, group: ModelGroup, plan: Plan) -> None:
        """The plan to report until one is applied."""
        self.plan = plan
        if not plan.overlaps:
            self._log(group, plan)

    def open(self, run: ComponentRun, plan: Plan, fallback: Plan, room_beside: int) -> Plan:
        """Returns `fallback` if any rank that it shards with could not allocate `plan`."""
        group, shards = run.group, self._sync.shards
        self._leave_beside(group, room_beside)
        return self._apply(
            group,
            plan,
            fallback,
            lambda plan: self._fetcher.open(group, plan, run.branches, shards),
        )

    def move(self, run: ComponentRun, plan: Plan, fallback: Plan, room_beside: int) -> Plan:
        """The same between two blocks of an open run."""
        self._leave_beside(run.group, room_beside)
        if plan == self.plan:
            self.bytes_beside = self._residents.nbytes - plan.resident_bytes
            return plan
        return self._apply(run.group, plan, fallback, self._fetcher.switch)

    def close(self) -> None:
        """Frees all but the residents."""
        self._fetcher.close()
        self._encoders.close()

    def shrink(self, room: int, *, just_ran: ModelGroup | None = None) -> None:
        """The group that has just run is needed again last, so its residents go first."""
        groups = self._fetcher.groups[::-1]
        self._shrink(sorted(groups, key=lambda group: group is not just_ran), room)

    def preload(self, plans: Sequence[tuple[ModelGroup, Plan, int]], room: int) -> None:
        """Between requests: the residents of each plan, in turn, as far as they fit.

        Each plan comes with the room that its run leaves for other groups.
        """
        for group, plan, _ in plans:
            self._residents.trim_to(group, plan)
        later = self._fetcher.groups
        for group, plan, room_beside in plans:
            later.remove(group)
            if group.is_on_disk:
                plan = self._part_within(group, plan, room)
            # Loading takes a bundle's worth beside the residents, for which the buffers stand.
            if (left := room - plan.resident_bytes - plan.staging_bytes) < 0:
                return
            self._shrink(later, left)
            if not _fits(partial(self._fetcher.preload, group, plan)):
                self._fetcher.copy_stream.drain()
                return self._shrink([group], 0)
            room = min(room - plan.resident_bytes, room_beside)

    def preload_encoders(self, room: int) -> None:
        """After `preload`. `room` is for all residents, and holds only until the encoders end."""
        self._encoders.preload(max(0, room - self._residents.nbytes))
        self._is_preloading, self._preloaded_blocks = True, 0

    def reserve_for_encoders(self, room: int) -> None:
        """As a request begins. They keep what they fetch, if the latest run left room for it.

        A rank under load never idles, so nothing else would give them residents.
        """
        room = min(room - self._residents.nbytes, self.room_beside - self.bytes_beside)
        if room > self._encoders.resident_bytes:
            self._encoders.reserve(room)

    def preload_next(self) -> bool:
        """While the rank idles: one block's residents from disk. False once there are no more."""
        if not self._is_preloading:
            return False
        fetchers, self._is_preloading = (self._encoders.fetcher, self._fetcher), False
        try:
            self._is_preloading = any(fetcher.preload_next() for fetcher in fetchers)
        except (ChunkFlowError, torch.OutOfMemoryError) as error:
            logger.warning("ChunkFlow leaves the rest of its residents to a request. %s", error)
            for fetcher in fetchers:
                fetcher.copy_stream.drain()
            return False
        self._preloaded_blocks += self._is_preloading
        if self._preloaded_blocks and not self._is_preloading:
            count = self._preloaded_blocks
            logger.info("ChunkFlow has read %d blocks' residents from disk while idle.", count)
        return self._is_preloading

    def free_all(self) -> None:
        """The host store may change after it."""
        self._fetcher.close()
        if self._residents.nbytes:
            self.shrink(0)
        self._fetcher.forget_host_bytes()
        self._encoders.forget_host_bytes()

    def unpack(self, group: ModelGroup) -> None:
        self.free_all()
        for model in group.models:
            model.unpack()

    def _part_within(self, group: ModelGroup, plan: Plan, room: int) -> Plan:
        """The most of `plan` that can be preloaded, unless the group holds more already."""

        def fits(part: Plan) -> bool:
            return part.resident_bytes + part.staging_bytes <= room

        if fits(plan):
            return plan
        part = bisect_plans(group.sizes, plan.packed_residents, plan.cache_bytes, fits, toward=1)
        is_useful = self._residents.nbytes_of(group) < part.resident_bytes < plan.resident_bytes
        return part if is_useful else plan

    def _leave_beside(self, group: ModelGroup, room: int) -> None:
        self.room_beside = room
        self._shrink([other for other in self._fetcher.groups if other is not group], room)

    def _shrink(self, groups: Sequence[ModelGroup], room: int) -> None:
        """Until these groups' and the encoders' residents fit in `room`. First groups go first."""
        held = sum(map(self._residents.nbytes_of, groups))
        self._encoders.shrink(room - held)
        goal = self._residents.nbytes - held + room
        for group in groups:
            self._residents.shrink(group, self._residents.nbytes - goal)

    def _apply(
        self, group: ModelGroup, plan: Plan, fallback: Plan, allocate: Callable[[Plan], None]
    ) -> Plan:
        if not self._sync.confirm(group, allocated=_fits(lambda: allocate(plan))):
            self._fetcher.free_buffers()
            self._fetcher.copy_stream.drain()
            self.shrink(0)
            plan = fallback
            self._allocate_or_fail(group, lambda: allocate(fallback))
        self.plan, self.bytes_beside = plan, self._residents.nbytes - plan.resident_bytes
        self._log(group, plan)
        return plan

    def _allocate_or_fail(self, group: ModelGroup, allocate: Callable[[], None]) -> None:
        """Ranks that shard fail together, so that none is left waiting in a gather."""
        allocated = False
        try:
            allocate()
            allocated = True
        finally:
            everywhere = self._sync.confirm(group, allocated=allocated)
        if not everywhere:
            raise torch.OutOfMemoryError("Another rank is out of memory for ChunkFlow's buffers.")

    def _log(self, group: ModelGroup, plan: Plan) -> None:
        if self._logged.get(group) == plan:
            return
        self._logged[group], remarks = plan, ""
        if not plan.overlaps:
            remarks += " They hold one block, so copies cannot overlap compute."
        if group.wanted_cache_bytes and not plan.cache_bytes:
            remarks += " The text cache is off for want of memory."
        is_setback = not plan.overlaps or (remarks and self._wants_cache)
        logger.log(
            logging.WARNING if is_setback else logging.INFO,
            "ChunkFlow keeps %s of block weights on the device%s, and fetches %s a pass through "
            "%s of buffers.%s",
            format_size(plan.resident_bytes),
            ", packed" if plan.packed_residents else "",
            format_size(plan.wire_bytes),
            format_size(plan.buffer_bytes),
            remarks,
        )


def _fits(allocate: Callable[[], None]) -> bool:
    try:
        allocate()
    except torch.OutOfMemoryError:
        logger.warning("ChunkFlow found less device memory than was free a moment ago.")
        return False
    return True
