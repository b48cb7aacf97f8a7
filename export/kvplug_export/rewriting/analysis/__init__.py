"""Analysis of the source graph, by running small steps through it."""
