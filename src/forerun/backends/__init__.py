"""Backends: each runs a traced `Program` on one kind of device."""
