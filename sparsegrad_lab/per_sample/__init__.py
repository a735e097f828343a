"""Per-sample gradients: what each example contributes, from one backward pass.

Read in this order: rules (one per op), terms (gradients kept in factors), expanded (the
mechanism), context and gradients (the public calls), problem (their arguments), routes, fallback,
norms. A rule does not hold everywhere: `axes` and `hooks` follow the batch to find out, `refusals`
says no, and `verify` asks a loop.
"""
