"""Per-sample gradients: what each example contributes, from one backward pass.

Read in this order: rules (one per op), terms (gradients kept in factors), expanded (the
mechanism), context and gradients (the public calls), problem (their arguments), fallback. A rule
does not hold everywhere: `axes` follows the batch to find out, and `refusals` says no.
"""
