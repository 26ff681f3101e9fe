"""From a `Kernel` to a shared library. `emit` needs TVM, `link` needs NVRTC, and neither needs the other or a GPU."""
