"""The loop annotations by which a schedule tells the lowering what to do. `intrinsics.warp.THREADS` is one more."""

GRID = "tk.grid"  # each iteration is a thread block; nested loops make one grid, the innermost fastest
GROUP = "tk.group"  # = n: blocks start in the order n rows, all of the last loop, the next n rows. Rows run from here
REVERSE = "tk.reverse"  # its last iterations start first

COPY = "tk.copy"  # = ASYNC or THROUGH_REGISTERS: this nest fills a shared tile from global memory
ASYNC, THROUGH_REGISTERS = "async", "registers"
UNFILLED = "tk.unfilled"  # this copy skips the rows past its tensor's last, whose results are dropped anyway
SPREAD = "tk.spread"  # the iterations of this copy are dealt out among a pipeline's steps
GATHER = "tk.gather"  # this copy looks its rows up in a tensor. In a RING the producer's threads make it, by cp.async
STAGES = "tk.stages"  # = n: the copies in this loop run n - 1 iterations ahead, through rings of n tiles
TEAM = "tk.team"  # = n: in this pipeline each n threads copy only what they read, and have their own barrier
STEPS = "tk.steps"  # this loop in a pipeline is unrolled into steps
PREFETCH = "tk.prefetch"  # this nest in a step runs one step early, across iterations too

FALLBACK = "tk.fallback"  # this nest's vectors turn scalar where the rows in global memory are not aligned
RESCALE_TEST = "tk.rescale_test"  # this nest says whether those below it that are marked RESCALE have anything to do
RESCALE = "tk.rescale"  # unless that test passes, this nest only copies the first buffer that it reads
ATOMIC = "tk.atomic"  # this nest adds to global memory that other thread blocks add to

# For sm_90a. A kernel with a RING gets a producer, and its thread blocks take tile after tile.
RING = "tk.ring"  # = n: TMA makes this load, into a ring of n tiles
PANEL = "tk.panel"  # = n: the tile of this load lies in panels of n columns, narrower than a line
TF32 = "tk.tf32"  # this load rounds its float32 elements to TF32
OUTGOING = "tk.outgoing"  # = n: this loop stores a warp's panels by TMA, up to n at a time
PRODUCT = "tk.product"  # this loop issues a group of wgmma
ORDER = "tk.order"  # = n, from 1: in its scan this nest starts as the nth of those that are numbered
OVERLAP = "tk.overlap"  # this scan's products run on into its next step
LAG = "tk.lag"  # in such a scan this nest, and the loads that only it needs, run one step late
TURNS = "tk.turns"  # groups of warps issue this scan's products in turn, so one's run beside another's other work
CLUSTER = "tk.cluster"  # = n: so many neighbours along this grid loop form a cluster, and share their common loads
EARLY = "tk.early"  # this grid starts, and waits, while the kernel ahead of it in the stream ends

SHARED_BUDGET = "tk.shared_budget"  # = n, on the function: its tiles may take at most n bytes of shared memory

# Left by one pass for the next.
FETCH, DEPOSIT = "fetch", "deposit"  # values of COPY: the two halves of a copy through registers
LOOK_UP = "tk.look_up"  # this nest fetches the rows that a GATHER takes
READS = "tk.reads"  # shared buffers that this statement counts as reading
RINGS = "tk.rings"  # the shared buffers whose uses this pipeline has ordered
