from tests.ops.conftest import poisoned  # noqa: F401
