"""The output layer and its cross-entropy in tiles, so that the logits never exist whole.

Read in this order: tiled (the loss, a few rows at a time), deferred (logits that are only made if
something else reads them), product (how they are made then), deferring (finding the layer).
"""
