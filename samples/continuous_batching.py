"""Continuous batching, with requests added and cancelled between steps: python continuous_batching.py MODEL_FOLDER"""

import sys

import kvplug

SYSTEM = {"role": "system", "content": "You answer questions about the natural world, in one short sentence."}
arrivals = {0: "Why is the sky blue?", 3: "Why is grass green?", 5: "Why is the sea salty?"}

batch = kvplug.LLM(sys.argv[1], draft="lookup").batch()
answers: dict[int, str] = {}
step = 0
while batch or arrivals:
    if question := arrivals.pop(step, None):
        answers[batch.add([SYSTEM, {"role": "user", "content": question}], max_new_tokens=24)] = ""
    if step == 4:
        batch.cancel(1)  # as when a client disconnects
    for chunk in batch.step():
        answers[chunk.index] += chunk.text
        if chunk.stats:
            print(f"Request {chunk.index}, with {chunk.stats.cached_tokens} tokens cached: {answers[chunk.index]!a}")
    step += 1
