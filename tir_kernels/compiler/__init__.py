"""From a `Kernel` to a shared library. `emit` needs TVM, `link` needs nvcc, and neither needs the other or a GPU."""
