"""Each pattern is one class, with its checks, its definition and its lowering, beside its constructor."""
