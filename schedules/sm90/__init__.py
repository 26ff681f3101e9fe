"""Schedules for Hopper's instructions: TMA, mbarriers and wgmma. They run on compute capability 9.0 alone."""
