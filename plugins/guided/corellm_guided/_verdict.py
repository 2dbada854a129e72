def check_answer(compiled, answer, model):
    return compiled.parsed.parse(answer)
