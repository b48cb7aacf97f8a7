"""The metadata entries that kvplug writes in an ONNX file."""

# On an exported model: its context length, for tools that are given the file without its folder.
MAX_CONTEXT_KEY = "kvplug.max_context"
# On a model that `kvplug lower` wrote.
LOWERED_KEY = "kvplug.lowered"
# On any model, with the value "1": the CPU provider keeps float32 activations where the weights are quantised.
EXACT_KEY = "kvplug.exact_activations"
# On a lowered attention's weights, which are float32: the 16-bit type to which the low-precision baseline rounds them.
BASELINE_TYPE_KEY = "kvplug.plain_type"

# On two nodes of a layer's experts, with one of the values below.
EXPERTS_KEY = "kvplug.experts"
FIRST_MATMUL = "first_product"  # their first MatMul
PICK = "pick"  # the Gather that selects among their results
