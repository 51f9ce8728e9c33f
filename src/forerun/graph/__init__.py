"""What models and backends agree on: ops, the program traced from them, and one step's batch."""
