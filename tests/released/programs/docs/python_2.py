with llm.context() as ctx:
    seq, batch = ctx.sequence(), ctx.batch()
    tokens = llm.tokenize("The capital of France is", add_special=True)
    for _ in range(8):
        batch.clear()
        batch.add(seq, tokens, output="last")
        rows = ctx.decode(batch)[seq]
        ctx.commit(seq, len(tokens))
        tokens = [int(rows[-1].argmax())]
        if tokens[0] in llm.end_tokens:
            break
        print(llm.detokenize(tokens), end="")
