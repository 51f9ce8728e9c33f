from forerun import LLM

with LLM("HuggingFaceTB/SmolLM2-360M-Instruct") as llm:
    out = llm.chat([{"role": "user", "content": "Name three rivers."}], max_tokens=64, seed=1)
    print(out.text, out.finish_reason, out.timings)

    for piece in llm.stream("Once upon a time", max_tokens=32):
        print(piece, end="", flush=True)
