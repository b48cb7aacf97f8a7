"""kvplug's runtime in the model benchmark. It decodes greedily, to the full length that is asked for."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

from kvplug import LLM
from kvplug_bench.model.peer import Request


class Ours(LLM):
    def answer(self, requests: Sequence[Request]) -> list[list[int]]:
        """Answer all the requests at once, from an empty cache."""
        self.clear_cache()
        batch = self.batch()
        answers: dict[int, list[int]] = {
            batch.add(prompt, max_new_tokens=count, stop_tokens=[]): [] for prompt, count in requests
        }
        while batch:
            for chunk in batch.step():
                assert chunk.token is not None
                answers[chunk.index].append(chunk.token)
        return list(answers.values())

    def prefilled(self, request: Request) -> Callable[[], Iterator[int]]:
        """Return a function that streams the answer. From its second call on, the prompt is in the cache."""
        prompt, count = request
        stream = partial(self.stream, [prompt], max_new_tokens=count, stop_tokens=[])
        return lambda: (chunk.token for chunk in stream() if chunk.token is not None)
