vectors = LLM("sentence-transformers/all-MiniLM-L6-v2").embed(["A man eats.", "A dog runs."])
scores = LLM("cross-encoder/ms-marco-MiniLM-L6-v2").rerank("Who eats?", ["A man eats.", "A dog runs."])
