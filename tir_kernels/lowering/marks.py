"""The loop annotations by which a schedule tells the lowering what to do. `intrinsics.warp.THREADS` is one more."""

GRID = "tk.grid"  # each iteration is a thread block; nested loops make one grid, the innermost fastest
GROUP = "tk.group"  # = n: blocks start in the order n rows, all of the last loop, the next n rows. Rows run from here
REVERSE = "tk.reverse"  # its last iterations start first

COPY = "tk.copy"  # = ASYNC or THROUGH_REGISTERS: this nest fills a shared tile from global memory
ASYNC, THROUGH_REGISTERS = "async", "registers"
SPREAD = "tk.spread"  # the iterations of this copy are dealt out among a pipeline's steps
STAGES = "tk.stages"  # = n: the copies in this loop run n - 1 iterations ahead, through rings of n tiles
TEAM = "tk.team"  # = n: in this pipeline each n threads copy only what they read, and have their own barrier
STEPS = "tk.steps"  # this loop in a pipeline is unrolled into steps
PREFETCH = "tk.prefetch"  # this nest in a step runs one step early, across iterations too

FALLBACK = "tk.fallback"  # this nest's vectors turn scalar where the rows in global memory are not aligned
SELDOM = "tk.seldom"  # this nest multiplies rows by what is mostly 1, or lessens them by what is mostly 0
ATOMIC = "tk.atomic"  # this nest adds to global memory that other thread blocks add to

# Left by one pass for the next.
FETCH, DEPOSIT = "fetch", "deposit"  # values of COPY: the two halves of a copy through registers
RINGS = "tk.rings"  # the shared buffers whose uses this pipeline has ordered
