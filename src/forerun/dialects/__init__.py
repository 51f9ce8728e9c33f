"""The JSON of the OpenAI, Anthropic and llama-server APIs, to requests and back, for the server and batch jobs."""
