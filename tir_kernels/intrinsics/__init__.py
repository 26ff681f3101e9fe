"""Warp instructions as tensor intrinsics: a description, which a schedule matches, and an implementation."""
