"""How right and how fast the public operators are: references, cases, meters, suites and their reports."""
