"""The metadata entries that kvplug writes in an ONNX file."""

# Of an exported model: its context length, for tools that are given the file without its folder.
MAX_CONTEXT_KEY = "kvplug.max_context"
# Of a model that `kvplug lower` wrote.
LOWERED_KEY = "kvplug.lowered"

# Of two nodes of a layer's experts, with one of the values below.
EXPERTS_KEY = "kvplug.experts"
FIRST_PRODUCT = "first_product"  # their first MatMul
PICK = "pick"  # the Gather that picks among their results
