"""CUDA C++ sources, which `dmlstats.devices.cuda` compiles on first use."""
