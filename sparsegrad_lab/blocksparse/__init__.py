"""Sparse *weights*: a layer that stores and multiplies only some square blocks of its matrix.

It follows Gray, Radford and Kingma, "GPU Kernels for Block-Sparse Weights". Read in this order:

    layouts     chooses which blocks exist
    products    multiplies by them, forward and backward, in plain torch
    layer       is the module that holds the blocks
    grouping    computes the gradient of a reused weight for several uses at once
    kernels     does the same products in compiled code, for the CPU
"""
