from forerun import LLM

llm = LLM("HuggingFaceTB/SmolLM2-360M-Instruct")
print(llm.chat([{"role": "user", "content": "Name three rivers."}], max_tokens=64).text)
