"""The release. pyproject.toml reads it from here, so that a checkout knows it without being installed."""

__version__ = "0.1.0"
