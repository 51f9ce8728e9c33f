"""How well a model predicts: perplexity, KL divergence and multiple choice, by llama-perplexity's methods."""
