"""Sparse *gradients*: the forward pass is exact, and backward keeps a few entries per sample.

Read in this order: policies (how many), selection (which), functions (the backward pass),
paths (three ways to multiply), layers, observers, and convert with its projections and advice.
The kernels are only there for speed.
"""
