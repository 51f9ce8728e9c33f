"""The generation loop, and the bookkeeping of sequences and KV pages beneath it."""
