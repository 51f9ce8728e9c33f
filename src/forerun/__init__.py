"""forerun: a fast, deterministic engine for GGUF language models."""
