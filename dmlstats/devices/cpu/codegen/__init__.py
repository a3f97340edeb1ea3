"""Numba decorators and LLVM intrinsics."""
