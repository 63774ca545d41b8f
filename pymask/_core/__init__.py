"""Expressions, primitives, geometry and checks. Nothing here knows a particular pattern or output."""
