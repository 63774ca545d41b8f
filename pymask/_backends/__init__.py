"""Binds a mask to its geometry, and builds cells natively or from the definitions."""
