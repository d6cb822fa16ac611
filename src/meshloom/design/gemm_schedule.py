"""The mapper's choices for a product on an RDU."""

from meshloom.ir.record import Node
from meshloom.ir.workload import Dataflow


class GemmSchedule(Node, frozen=True):
    """A grid of `rows` x `cols` multipliers, `groups` times over along K, and the loops that feed it.

    Each multiplier takes `a_streams` blocks of `block_m` rows and `b_streams` blocks of `block_n` columns, `chunk`
    deep. The first chunk is `skip` short. A tile is what the whole grid covers. The loops are

        for each panel of the outer operand (B if `outer_b`, else A), which is `panel` tiles
            for each tile of the inner operand
                for each tile of the panel
                    for each chunk

    and with `keeps` the panel stays on the chip while the inner operand streams by; without, it is fetched again.
    Sums stay in the accumulators from chunk to chunk, unless the design `spills` them to memory. Results drain to a
    collector for every `gather_rows` x `gather_cols` multipliers, then through `funnels` levels of fewer memory units
    to the stores; each of those takes `fan_in` of the level before, or with 0 as many as it has ports for. An
    address generator fills `a_share` of the A streams, or `b_share` of the B streams, and `move_lanes` is the most
    elements that one moves in a cycle.

    Each `band_rows` rows of the grid, or with 0 all of them, make a band, which walks its own stretch of A's rows. So
    its streams keep to their own units of a home. With `lines`, A is a convolution's image, and each band loads it
    from line buffers. With `holds`, each store has its own copy of the epilogue's small operands. The first
    `b_preloaded` blocks of each stream of B are loaded by earlier calls.

    The search puts an array in each numeric field, to describe many schedules at once.
    """

    dataflow: Dataflow
    lanes_m: int
    lanes_n: int
    lanes_k: int
    a_streams: int
    b_streams: int
    rows: int
    cols: int
    groups: int
    block_m: int
    block_n: int
    chunk: int
    skip: int
    spills: bool
    outer_b: bool
    keeps: bool
    panel: int
    a_depth: int
    b_depth: int
    c_depth: int
    a_share: int
    b_share: int
    gather_rows: int
    gather_cols: int
    funnels: int
    move_lanes: int
    band_rows: int = 0
    holds: bool = False
    lines: bool = False
    fan_in: int = 0
    b_preloaded: int = 0

    @property
    def height(self) -> int:
        """A tile's rows."""
        return self.rows * self.a_streams * self.block_m

    @property
    def band_height(self) -> int:
        """A band's rows of a tile, or 0."""
        return self.band_rows * self.a_streams * self.block_m

    @property
    def width(self) -> int:
        """A tile's columns."""
        return self.cols * self.b_streams * self.block_n
