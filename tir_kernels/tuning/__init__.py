"""MetaSchedule search over configs. Only `search` needs TVM, so candidates can be measured on a machine without it."""
