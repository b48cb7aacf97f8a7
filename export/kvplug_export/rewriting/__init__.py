"""The ONNX front end: rewriting a language model with a `Concat(past, new)` cache into one with kvplug's ops.

`conversion.convert` runs the stages. `analysis` works out what the source graph does, `expansions` reduces it to
standard ops, `attention` and `recurrent` recognise each layer, and `packing`, `lm_head` and `paged` build the result.
"""
