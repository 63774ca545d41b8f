"""Masks from FlexAttention functions.

Nearly every real mask_mod does its arithmetic on the query alone and on the key alone, and only
compares across. So the splitter calls it once, on stand-ins. It runs each one-sided operation on all
rows or all columns at once, and turns those that mix the sides into primitives.
"""
