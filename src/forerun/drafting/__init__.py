"""Guessing the next tokens, and deciding how many guesses are worth checking."""
