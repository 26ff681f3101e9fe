"""The passes for kernels of sm_90a whose warps specialize: a producer starts the copies, and consumers compute."""

from tvm.tirx import Stmt

from tir_kernels.lowering import shared, shortcuts
from tir_kernels.lowering.hopper import accumulators, order, places, stores
from tir_kernels.lowering.hopper.consumer import consume
from tir_kernels.lowering.hopper.persistent import Grid
from tir_kernels.lowering.hopper.rings import Rings, group_loads
from tir_kernels.lowering.hopper.tensor_maps import TensorMaps
from tir_kernels.lowering.launch import Launch


def specialize(body: Stmt, launch: Launch) -> tuple[Stmt, shared.Pool]:
    """From one program for a tile to the producer's and the consumers', each in a loop over the block's tiles."""
    grid, maps = Grid(launch, body), TensorMaps(launch, body)
    body = order.reorder_scans(group_loads(accumulators.keep_in_place(shared.narrow_panels(body))))
    body, staging = stores.lower_stores(body, launch, maps)
    rings = Rings(body, launch, grid, maps)
    body = rings.on_slots(body)
    managed = [*rings.buffers, *staging]
    before, consumer = consume(body, launch, rings, managed)
    consumers = [*before, grid.each_tile(shortcuts.add_shortcuts(consumer)), stores.finish()]
    producer = [grid.each_tile(rings.produce(body)), *rings.drain()]
    body = grid.assemble([*rings.initialize(), *maps.prefetch()], rings.reset(), producer, consumers, rings.issuers)
    pool = shared.Pool(body, managed)
    return places.resolve(body, launch, pool), pool
