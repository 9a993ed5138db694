"""The two ways in which a pool takes memory from the driver and gives it back."""

from collections.abc import Iterable

from memfit.allocator.blocks import MIN_BLOCK_BYTES, SMALL_REQUEST_BYTES, Block, Driver, Pool, page_bytes, segment_bytes
from memfit.core.allocator_settings import AllocatorSettings
from memfit.core.units import round_up

_ENDLESS_RANGE_BYTES = 2**60


class FixedSegments:
    """PyTorch's default. A segment can go back to the driver only when all of it is free."""

    def __init__(self, driver: Driver, settings: AllocatorSettings, oversize_bytes: float) -> None:
        self._driver = driver
        self._settings = settings
        self._oversize_bytes = oversize_bytes

    def best_fit(self, pool: Pool, size_bytes: int) -> Block | None:
        return pool.best_fit(size_bytes)

    def should_split(self, block: Block, size_bytes: int) -> bool:
        rest_bytes = block.size_bytes - size_bytes
        if block.pool.small:
            return rest_bytes >= MIN_BLOCK_BYTES
        return rest_bytes > SMALL_REQUEST_BYTES and size_bytes < self._oversize_bytes

    def grow(self, pool: Pool, size_bytes: int) -> Block | None:
        """A block of at least this size that is in no pool, or None if the card has no room."""
        taken_bytes = segment_bytes(size_bytes, self._settings)
        if not self._driver.take(taken_bytes):
            return None
        segment = self._driver.new_segment(taken_bytes)
        return Block(segment.address, taken_bytes, pool, segment)

    def shrink(self, pool: Pool) -> None:
        for block in _free_segments([pool]):
            self._give_back(block)

    def drop_oversize(self, pool: Pool, size_bytes: int) -> bool:
        """Give back one oversize block that would hold the request, or else the largest ones until they add up to it.

        False if they never do. Those that went stay gone.
        """
        wanted_bytes = max(size_bytes, self._oversize_bytes)
        oversize = [block for block in _free_segments([pool]) if block.size_bytes >= self._oversize_bytes]
        enough_alone = [block for block in oversize if block.size_bytes >= wanted_bytes]
        for block in enough_alone[:1] or reversed(oversize):
            self._give_back(block)
            wanted_bytes -= block.size_bytes
            if wanted_bytes <= 0:
                return True
        return False

    def collect_garbage(self, pools: Iterable[Pool], threshold_bytes: int) -> None:
        """Give back all free segments of at least the average age, round by round, until under the threshold."""
        segments = _free_segments(pools)
        while segments and self._driver.reserved_bytes > threshold_bytes:
            average_age = sum(block.age for block in segments) / len(segments)
            for block in segments:
                if block.age >= average_age:
                    self._give_back(block)
            segments = [block for block in segments if block.age < average_age]

    def _give_back(self, block: Block) -> None:
        block.pool.remove(block)
        self._driver.give_back(block.size_bytes)


def _free_segments(pools: Iterable[Pool]) -> list[Block]:
    return [block for pool in pools for block in pool.free_blocks() if block.fills_segment]


class ExpandableSegments:
    """A pool holds one vast range of addresses, and maps pages of memory into it as needed.

    Free neighbours always merge, since no segment boundary lies between them, and any wholly free page can go back.
    """

    def __init__(self, driver: Driver, settings: AllocatorSettings, total_bytes: int | None) -> None:
        self._driver = driver
        self._settings = settings
        # An eighth more than the card holds: c10/cuda/CUDACachingAllocator.cpp, 2.13
        self._range_bytes = _ENDLESS_RANGE_BYTES if total_bytes is None else total_bytes + total_bytes // 8

    def best_fit(self, pool: Pool, size_bytes: int) -> Block | None:
        """A block that could grow counts at its grown size, but only against those next to it in the pool's order."""
        best = None
        for block in pool.at_least(size_bytes):
            if best and _grown_bytes(block) >= _grown_bytes(best):
                break
            best = block
        return best

    def should_split(self, block: Block, size_bytes: int) -> bool:
        return block.size_bytes - size_bytes >= MIN_BLOCK_BYTES

    def grow(self, pool: Pool, size_bytes: int) -> Block | None:
        """A block of at least this size that is in no pool, or None if the card has no room."""
        block = _lowest_opening(pool, size_bytes)
        if block is None:
            if size_bytes > self._whole_pages(pool, self._range_bytes):
                return None
            block = self.new_range(pool)
        if not block.mapped:
            block = self.map(block, size_bytes)
        while block and block.size_bytes < size_bytes:
            assert block.after  # The opening is long enough.
            block = self.map(block.after, size_bytes - block.size_bytes)
        if block:
            pool.remove(block)
        return block

    def new_range(self, pool: Pool) -> Block:
        range_bytes = self._whole_pages(pool, self._range_bytes)
        segment = self._driver.new_segment(range_bytes)
        block = Block(segment.address, range_bytes, pool, segment, mapped=False)
        pool.add(block)
        return block

    def map(self, gap: Block, size_bytes: int) -> Block | None:
        """Back the start of an unmapped block with pages. Returns the free block that they become part of."""
        pool = gap.pool
        mapped_bytes = min(self._whole_pages(pool, size_bytes), gap.size_bytes)
        if not self._driver.take(mapped_bytes):
            return None
        pool.remove(gap)
        if mapped_bytes < gap.size_bytes:
            pool.add(gap.split(mapped_bytes))
        gap.mapped = True
        return pool.merge_in(gap)

    def shrink(self, pool: Pool) -> None:
        for block in pool.free_blocks():
            self._unmap_whole_pages(block)

    def drop_oversize(self, pool: Pool, size_bytes: int) -> bool:
        """PyTorch passes over expandable blocks here."""
        return False

    def collect_garbage(self, pools: Iterable[Pool], threshold_bytes: int) -> None:
        """PyTorch collects no expandable blocks."""

    def _unmap_whole_pages(self, block: Block) -> None:
        pool = block.pool
        page = page_bytes(pool.small, self._settings)
        lead_bytes = (block.segment.address - block.address) % page
        unmapped_bytes = (block.size_bytes - lead_bytes) // page * page
        if unmapped_bytes <= 0:
            return
        pool.remove(block)
        if lead_bytes:
            lead, block = block, block.split(lead_bytes)
            pool.add(lead)
        if unmapped_bytes < block.size_bytes:
            pool.add(block.split(unmapped_bytes))
        block.mapped = False
        self._driver.give_back(unmapped_bytes)
        if (gap := pool.merge_in(block)).fills_segment:
            pool.remove(gap)

    def _whole_pages(self, pool: Pool, size_bytes: int) -> int:
        return round_up(size_bytes, page_bytes(pool.small, self._settings))


def _grown_bytes(block: Block) -> int:
    return block.size_bytes + (block.after.size_bytes if block.after and not block.after.mapped else 0)


def _lowest_opening(pool: Pool, size_bytes: int) -> Block | None:
    """The first block of the lowest run that is long enough, has nothing in use, and takes in an unmapped gap."""
    for gap in sorted(pool.unmapped, key=lambda gap: gap.address):
        first = gap.before if gap.before and not gap.before.in_use else gap
        block: Block | None = first
        while block and not block.in_use:
            if block.address + block.size_bytes - first.address >= size_bytes:
                return first
            block = block.after
    return None
