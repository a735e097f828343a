"""Sparse *gradients*: the forward pass is exact, and backward keeps a few entries per sample.

`convert.sparsify` turns a model's layers into those of `layers`, whose backward pass is in
`functions`. For each gradient that reaches a layer, that pass asks three questions:

    How many entries may each sample keep?   `shares`, which asks one of the `policies`
    Which entries are kept?                  `selection`
    How are they multiplied?                 `paths`

The names follow TinyProp's paper. A sample's gradient g has N entries, of which K are kept.
Its *error* Y is the sum of |g|, and Y_max is the largest error that the layer has seen. A layer's
*depth* is the number of layers between it and the output. For a linear layer, every row of features
is a sample, so an input of (batch, tokens, features) has batch × tokens of them.

`observers` shows what a pass kept. `projections` recognises linear layers of other classes, and
`advice` words the warnings of `sparsify`. The `kernels` are only there for speed.
"""
