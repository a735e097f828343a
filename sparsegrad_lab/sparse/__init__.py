"""Sparse *gradients*: the forward pass is exact, and backward keeps a few entries per sample.

Read in this order: policies, history and shares (how many), ranking and picks (which), selection
(both together), functions (the backward pass), paths (three ways to multiply), layers, observers,
and convert with its projections and advice. The kernels are only there for speed.
"""
