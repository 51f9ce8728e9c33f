"""Coverage-guided fuzzing of the file parsers. docs/fuzzing.md says how to run it."""
