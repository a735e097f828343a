"""Per-sample gradients: what each example contributes, from one backward pass.

Read in this order: rules (one per op), terms (gradients kept in factors), expanded and taps (the
mechanism), context and gradients (the public calls), problem (their arguments), routes, fallback,
norms. Transformers need more: `meeting`, `weights` and `rewrites` cover weights outside any rule,
and `own_loss` splits a model's loss by sample. A rule does not hold everywhere: `axes`, `moves`,
`hooks` and `escapes` follow the batch to find out, `refusals` says no, and `verify` asks a loop.
"""
