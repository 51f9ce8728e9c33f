"""The routes that generate nothing. `forerun.dialects` has the others."""
