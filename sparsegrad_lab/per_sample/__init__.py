"""Per-sample gradients: what each sample of a batch contributes, from one backward pass.

A weight's gradient is a sum over the samples. For each common op, a *rule* works out the terms of
that sum from the op's input and the gradient of its output, which an ordinary backward pass has
anyway. Where the rules do not hold, the model runs on one sample at a time instead. A result's
`.route` says which way was taken: "rules", "vmap" or "loop". B is always the batch size.

Read the files in this order, which is that of a call of `clipped_grads`:

    gradients     the three public functions
    objective     their arguments: a model, a batch and a loss
    verify        compares the rules with a loop, the first time that it sees a model
    one_pass      runs the forward and the backward pass for the rules
    session       swaps the model's parameters for expanded weights; `expand_weights`
    expanded      what happens when a torch function is given such a weight
    rules         one rule for each op
    grad_sample   the rules' results, often kept as factors, with their norms and clipped sums
    axes          follows the batch through every op, to see that the samples stay apart
    refusals      the errors for a model in which they do not
    fallback      vmap and the loop
"""
