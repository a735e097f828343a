"""`fit_budget`: measure the model, choose a plan, run it, and watch it."""
