"""Schedules for Ampere's instructions: cp.async, ldmatrix and mma. They run on every later card."""
