"""Attention that skips what a mask hides."""
