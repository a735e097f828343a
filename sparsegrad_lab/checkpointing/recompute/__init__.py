"""Op-level checkpointing: store what is costly to make, and replay what is cheap.

Read in this order: trace (the graph as data), retro (the store and its counts), tracer (the
watcher that builds both).
"""
