"""Attention's entry points, and the operators behind them."""
