"""Which technique pays on my model?

`anatomy` learns what the model is made of, and `techniques` chooses from that how to apply each
function of `recipe`. `experiment` measures them, and `reasons` says why one did not pay.
"""
