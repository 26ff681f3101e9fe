"""How each definition runs on an architecture: recipes of `Schedule` primitives and loop annotations."""
