"""Checks that CuPy, the driver and a GPU are available."""

_EXTRAS = (
    "`pip install 'dmlstats[cuda13]'`, or `dmlstats[cuda12]` if nvidia-smi shows CUDA version 12"
)
_NO_DRIVER = {34, 35}  # cudaErrorStubLibrary and cudaErrorInsufficientDriver.
_NO_DEVICE = 100


def require_gpu(index: int) -> None:
    """Raise unless the GPU with this `index` can be used."""
    try:
        import cupy
    except ImportError as error:
        state = "is not installed" if error.name == "cupy" else "fails to load"
        raise ImportError(f"CUDA needs CuPy, which {state}. Install it with {_EXTRAS}.") from error
    try:
        gpu_count = cupy.cuda.runtime.getDeviceCount()
    except cupy.cuda.runtime.CUDARuntimeError as error:
        if error.status in _NO_DRIVER:
            raise RuntimeError(
                "CUDA needs NVIDIA's driver, which is missing or too old for this CuPy. Install a "
                f"current driver, then the CuPy that matches it with {_EXTRAS}."
            ) from error
        if error.status != _NO_DEVICE:
            raise
        gpu_count = 0
    if gpu_count == 0:
        raise RuntimeError(
            "CUDA needs a GPU, and NVIDIA's driver finds none. Check nvidia-smi and "
            "CUDA_VISIBLE_DEVICES, or compute on the CPU."
        )
    if not 0 <= index < gpu_count:
        raise ValueError(
            f"There is no GPU {index}: this process sees {gpu_count}, numbered from 0."
        )
