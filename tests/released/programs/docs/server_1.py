import anthropic, openai

openai.OpenAI(base_url="http://127.0.0.1:8080/v1", api_key="none")
anthropic.Anthropic(base_url="http://127.0.0.1:8080", api_key="none")
