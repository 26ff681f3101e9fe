from pathlib import Path

# Kept between runs. Every entry is named for what it was built from, so it is always safe to keep or to delete.
CACHE = Path(__file__).parents[1] / "build" / "test-cache"
