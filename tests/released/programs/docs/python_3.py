llm.generate(long_prompt, max_tokens=1)
with llm.context() as ctx:
    ctx.save(ctx.sequence(llm.tokenize(long_prompt, add_special=True)), "prompt.state")

with other_llm.context() as ctx:
    seq = ctx.load("prompt.state")  # `generate` now reuses it too
