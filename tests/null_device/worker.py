"""The child of a `Process`. It answers each call on its standard input."""

import os
import pickle
import runpy
import sys
import traceback
from functools import cache


def main():
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what is printed must stay out of the answers
    load = cache(runpy.run_path)
    while sys.stdin.buffer.peek(1):
        place, name, arguments, keywords = pickle.load(sys.stdin.buffer)
        try:
            answer = load(str(place))[name](*arguments, **keywords), None
        except Exception as error:
            error.add_note(traceback.format_exc())
            answer = None, error
        pickle.dump(answer, answers)
        answers.flush()


if __name__ == "__main__":
    main()
