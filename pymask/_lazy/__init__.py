"""The tensor that `Mask.to_lazy` returns, which holds a description in place of its cells."""
