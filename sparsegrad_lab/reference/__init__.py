"""Each method once more, on one screen: what to read before the library.

    tinyprop             a backward pass that keeps each sample's largest entries
    grid                 a checkpoint, and layers cut into checkpointed tiles
    recompute            store or replay op by op, with n_required
    revolve              the optimal schedule for equal stages, and its executor
    per_sample           each sample's gradient, its norm, and the clipped sum
    block_sparse         a layer of blocks, with grouped weight gradients
    tiled_loss           an output layer and its cross-entropy, with no whole logits
    update_in_backward   Adam, with each weight updated as soon as its gradient is complete

Each is plain torch, imports nothing of ours, and can train a small model. They check no arguments
and are not tuned for speed. The tests hold each against the library.
"""
