"""`checkpoint`, and what makes a replay equal to its forward pass.

A *replay* is a second call of a function, made during backward, that computes again the
activations that the forward pass did not keep. Read the files in this order:

    checkpoint.py   forgetting activations in the forward pass, and refilling them in backward
    snapshot.py     what the forward pass depended on, and putting that back for the replay
    contexts.py     the same for the `with` blocks around it, such as autocast
    checks.py       making sure that the replay really was the same
"""
