"""The CUDA device, and the launchers of the kernels in `kernels/`."""
