"""The ways in which models write tool calls. Each format has its grammar and its reader side by side."""
