"""Small decoders with a `Concat(past, new)` cache, written node by node, in which any part can be changed."""

from dataclasses import dataclass, field
from itertools import count

import numpy as np
import onnx
import tokenizers
from onnx import TensorProto, helper, numpy_helper

from kvplug.backends.cpu import CpuModel
from kvplug.model.folder import read_manifest
from kvplug.model.step import Segment, pack_step
from kvplug_export import rewrite

VOCAB, CONTEXT, HEADS, SIZE = 50, 64, 4, 16
HIDDEN = HEADS * SIZE
MS = "com.microsoft."
FLOAT, INT32, INT64 = TensorProto.FLOAT, TensorProto.INT32, TensorProto.INT64
FLOAT_TYPES = {"tensor(float)": np.float32, "tensor(float16)": np.float16}
SEQUENCES = [np.random.default_rng(length).integers(VOCAB, size=length).tolist() for length in (40, 9, 23)]
PROMPTS = [33, 1, 20]


def unchanged(g, value):
    return value


def causal(g, queries, keys):
    return g("LessOrEqual", keys, queries)


def windowed(window):
    return lambda g, queries, keys: g("And", causal(g, queries, keys), g("Greater", keys, g("Sub", queries, window)))


def linear(g, rows, width, columns):
    return g("MatMul", rows, g.weight(width, columns))


def decomposed(g, hidden, scores=unchanged, softmax=lambda g, scores: g("Softmax", scores, axis=-1), scale=0.2):
    query, keys, values = g.heads_of(hidden, HEADS), *(g.repeated(g.cached(hidden)) for _ in "kv")
    product = scores(g, g("Mul", g("MatMul", query, g("Transpose", keys, perm=[0, 1, 3, 2])), g.number(scale)))
    return g.joined(g("MatMul", softmax(g, g("Add", product, g.bias())), values))


@dataclass
class Decoder:
    """Call it to add a node. Names are bare numbers, so that nothing can be found by them."""

    attention: object = decomposed
    visible: object = causal
    embed: object = lambda g, hidden: g("Add", hidden, g("Gather", g.weight(CONTEXT, HIDDEN), g.positions))
    between: object = unchanged  # on the hidden state, after each attention
    final: object = unchanged  # before the head
    linear: object = linear
    kv_heads: int = 2
    layers: int = 2
    opset: int = 18
    dtype: type = np.float32
    position_input: bool = True
    nodes: list = field(default_factory=list)

    def __post_init__(self):
        self.initializers, self.outputs, self.names, self.random = [], [], map(str, count()), np.random.default_rng(0)
        self.type = helper.np_dtype_to_tensor_dtype(np.dtype(self.dtype))
        self.inputs = [helper.make_tensor_value_info(name, INT64, ["b", name]) for name in self.step_inputs]
        self.tokens, self.total = (self("Gather", self("Shape", name), 1) for name in self.step_inputs[:2])
        self.past = self("Sub", self.total, self.tokens)
        self.rows = self("Range", self.past, self.total, 1)
        self.positions = "position_ids" if self.position_input else self("Reshape", self.rows, [1, -1])
        hidden = self.embed(self, self("Gather", self.weight(VOCAB, HIDDEN, spread=1), "input_ids"))
        for _ in range(self.layers):
            attended = self.linear(self, self.attention(self, hidden), HIDDEN, HIDDEN)
            hidden = self.between(self, self("Add", hidden, attended))
        logits = self.linear(self, self.final(self, hidden), HIDDEN, VOCAB)
        self.nodes.append(helper.make_node("Identity", [logits], ["logits"]))
        self.outputs.insert(0, helper.make_tensor_value_info("logits", self.type, None))

    @property
    def step_inputs(self):
        return ["input_ids", "attention_mask", "position_ids"][: 2 + self.position_input]

    def __call__(self, op, *inputs, outputs=1, name=None, **attributes):
        domain, _, op_type = op.rpartition(".")
        names = [item if isinstance(item, str) else self.constant(item) for item in inputs]
        results = [next(self.names) for _ in range(outputs)]
        self.nodes.append(helper.make_node(op_type, names, results, name, domain=domain, **attributes))
        return results[0] if outputs == 1 else results

    def constant(self, content):
        self.initializers.append(numpy_helper.from_array(np.asarray(content), next(self.names)))
        return self.initializers[-1].name

    def number(self, content):
        return self.constant(np.array(content, self.dtype))

    def weight(self, *shape, spread=None):
        return self.number(self.random.normal(0, spread or shape[0] ** -0.5, shape))

    def project(self, hidden, heads):
        return self.linear(self, hidden, HIDDEN, heads * SIZE)

    def heads_of(self, hidden, heads):
        return self("Transpose", self("Reshape", self.project(hidden, heads), [0, 0, heads, SIZE]), perm=[0, 2, 1, 3])

    def joined(self, heads):
        return self("Reshape", self("Transpose", heads, perm=[0, 2, 1, 3]), [0, 0, -1])

    def input(self, *shape):
        self.inputs.append(helper.make_tensor_value_info(next(self.names), self.type, shape))
        return self.inputs[-1].name

    def past_input(self):
        return self.input("b", self.kv_heads, "past", SIZE)

    def present(self, value):
        self.outputs.append(helper.make_tensor_value_info(value, self.type, None))
        return value

    def cached(self, hidden):
        return self.present(self("Concat", self.past_input(), self.heads_of(hidden, self.kv_heads), axis=2))

    def repeated(self, cache):
        return self("Gather", cache, np.arange(HEADS) // (HEADS // self.kv_heads), axis=1)

    def mask(self):
        seen = self.visible(self, self("Reshape", self.rows, [1, 1, -1, 1]), self("Range", 0, self.total, 1))
        return self("And", seen, self("Cast", "attention_mask", to=TensorProto.BOOL))

    def bias(self):
        return self("Where", self.mask(), self.number(0), self.number(np.finfo(self.dtype).min))

    def fused(self, op, *inputs, after=(), **attributes):
        """With a past of its own."""
        output, *presents = self(op, *inputs, self.past_input(), self.past_input(), *after, outputs=3, **attributes)
        for value in presents:
            self.present(value)
        return output

    def model(self):
        graph = helper.make_graph(self.nodes, "decoder", self.inputs, self.outputs, self.initializers)
        opsets = [helper.make_opsetid("", self.opset), helper.make_opsetid(MS[:-1], 1)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def save(model, folder, external=False):
    folder.mkdir(parents=True, exist_ok=True)
    onnx.save(model, folder / "model.onnx", save_as_external_data=external, location="weights")
    return folder / "model.onnx"


def write_tokenizer(folder):
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{index}": index for index in range(VOCAB)}, "w0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))


def source_logits(file, tokens, chunk=CONTEXT):
    """Run the source on stock ONNX Runtime. Its outputs must be the logits, then the caches in the inputs' order."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    session, rows = onnxruntime.InferenceSession(file, options), []
    caches = {
        item.name: np.zeros([{"b": 1, "past": 0}.get(dim, dim) for dim in item.shape], FLOAT_TYPES[item.type])
        for item in session.get_inputs()
        if item.type in FLOAT_TYPES
    }
    for start in range(0, len(tokens), chunk):
        end = min(start + chunk, len(tokens))
        step = {"input_ids": tokens[start:end], "attention_mask": [1] * end, "position_ids": range(start, end)}
        feed = {item.name: np.array([step[item.name]]) for item in session.get_inputs() if item.name in step}
        feed |= {item.name: np.array(0) for item in session.get_inputs() if item.name == "num_logits_to_keep"}
        logits, *presents = session.run(None, feed | caches)
        caches, rows = dict(zip(caches, presents, strict=True)), [*rows, *logits[0]]
    return np.array(rows, np.float32)


def batched_logits(folder, sequences, prompts):
    """Return each sequence's logits. The first step holds all the prompts, and each later one a token of each."""
    width = max(map(len, sequences)) // 16 + 1
    runner = CpuModel(folder, threads=1).runner(width * len(sequences), num_slots=len(sequences))
    rows = [[] for _ in sequences]
    has_pools = bool(read_manifest(folder).pools)
    while live := [index for index, tokens in enumerate(sequences) if len(rows[index]) < len(tokens)]:
        segments = []
        for index in live:
            start = len(rows[index])
            tokens = sequences[index][start : start + 1 if start else prompts[index]]
            blocks = range(index * width, (index + 1) * width)
            segments.append(Segment(tokens, start, blocks, len(tokens), slot=index if has_pools else None))
        found = iter(runner.run(pack_step(segments, runner.block_size)))
        for index, segment in zip(live, segments, strict=True):
            rows[index] += [next(found) for _ in segment.tokens]
    return [np.array(one) for one in rows]


def rewritten(model, folder, atol=2e-5, chunk=CONTEXT, source=None, check=True):
    """Rewrite the model, check a batch of unequal lengths against the source's logits, and return the report."""
    file = save(model.model() if isinstance(model, Decoder) else model, folder / "source")
    report = rewrite(file, folder / "out", max_context=CONTEXT, check=check)
    for tokens, found in zip(SEQUENCES, batched_logits(folder / "out", SEQUENCES, PROMPTS), strict=True):
        np.testing.assert_allclose(found, source_logits(source or file, tokens, chunk), atol=atol, rtol=0)
    return report
