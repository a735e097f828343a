"""The output layer (the *head*) and its cross-entropy in tiles, so the logits never exist whole.

Read tiled.py first, which computes the loss a few rows at a time. Then read deferred.py, which
brings that loss into a model's own forward pass without a change to the model.
"""
