"""One file for each dialect, and one for the routes that generate nothing."""
