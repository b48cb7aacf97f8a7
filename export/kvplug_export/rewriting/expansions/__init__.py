"""One rule a file: what a form in the source graph means, and what it becomes."""
