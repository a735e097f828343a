"""Meters for a training step: memory, FLOPs and time. `report.measure` runs all three.

the timeline       tracing runs the step, ledger keeps the books, and memory sums them up
the live tensors   describing finds each block's shape and readers, and live lists them
"""
