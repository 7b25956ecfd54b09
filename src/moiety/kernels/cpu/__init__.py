"""The CPU back end.

llvmlite generates the vector code (`tiles`, `packing`, `epilogues`) for one instruction set and dtype at a time.
Numba compiles the loops around it (`product`, `outer`, `sorting`) once, and they reach it through addresses.
"""
