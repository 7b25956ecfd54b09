"""Runs a small computation, such as one step of decoding, without Python between its operators.

`tracing` records the operators of one call, `lowering` turns each into nodes of a few kinds, `loops` generates vector
code for their exact shapes, and `program` lays out memory and a list of calls that `runtime` walks through.
Importing it imports Numba.
"""
