"""`forerun serve`: HTTP in the dialects of OpenAI, Anthropic and llama-server, over the one engine."""
