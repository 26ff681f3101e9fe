"""The tuning records that ship, a JSON file for each card that was measured (see `runtime.records`)."""
