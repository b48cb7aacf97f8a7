"""ONNX's and ONNX Runtime's ops, grouped by what they do. Each is named as `nodes.kind` names it."""

CONTRIB_DOMAIN = "com.microsoft"
MICROSOFT = f"{CONTRIB_DOMAIN}."

GQA = MICROSOFT + "GroupQueryAttention"
MHA = MICROSOFT + "MultiHeadAttention"
ROTARY = MICROSOFT + "RotaryEmbedding"
MATMUL_NBITS = MICROSOFT + "MatMulNBits"
QUANTISED_GATHER = MICROSOFT + "GatherBlockQuantized"
FUSED_EXPERTS = {MICROSOFT + "MoE", MICROSOFT + "QMoE"}
CONVS_WITH_STATE = ("CausalConvWithState", MICROSOFT + "CausalConvWithState")
VARLEN_CONV = MICROSOFT + "VarlenCausalConvWithState"
LINEAR_ATTENTIONS = ("LinearAttention", MICROSOFT + "LinearAttention")
GATED_DELTA_NET = MICROSOFT + "GatedDeltaNet"

FLOAT_MATMULS = {"MatMul", "Gemm"}
MATMULS = {*FLOAT_MATMULS, "Einsum", "MatMulInteger", MATMUL_NBITS}
NORMS = {"LayerNormalization", "RMSNormalization"}
REDUCTIONS = {
    *("ReduceL1", "ReduceL2", "ReduceLogSum", "ReduceLogSumExp", "ReduceMax"),
    *("ReduceMean", "ReduceMin", "ReduceProd", "ReduceSum", "ReduceSumSquare"),
}
ELEMENTWISE = {
    *("Abs", "Add", "Ceil", "Clip", "Div", "Floor", "Max", "Mean", "Min", "Mod", "Mul", "Neg", "Round", "Sign", "Sub"),
    *("Cos", "Erf", "Exp", "Log", "Pow", "Reciprocal", "Sin", "Sqrt", "Sum", "Tanh"),
    *("Celu", "Elu", "Gelu", "HardSigmoid", "HardSwish", "LeakyRelu", "Mish", "PRelu", "Relu", "Selu", "Sigmoid"),
    *("Softplus", "Softsign", "Swish"),
    *("And", "BitShift", "BitwiseAnd", "BitwiseOr", "Not", "Or", "Where", "Xor"),
    *("Equal", "Greater", "GreaterOrEqual", "IsInf", "IsNaN", "Less", "LessOrEqual"),
    *("Cast", "DequantizeLinear", "Identity", "QuantizeLinear"),
}
# These keep the elements and their order.
RESHAPES = {"Reshape", "Flatten", "Squeeze", "Unsqueeze"}
# These copy elements and compute nothing.
DATA_MOVEMENT = {*RESHAPES, "Concat", "Expand", "Gather", "Identity", "Slice", "Split", "Tile", "Transpose"}

# The input of each fused attention that holds its past keys. The past values come next.
PAST_INPUT = {"Attention": 4, GQA: 3, MHA: 6}
# The input of each fused recurrent op that holds its state. The next state is output 1.
STATE_INPUT = dict.fromkeys((*CONVS_WITH_STATE, *LINEAR_ATTENTIONS), 3) | {VARLEN_CONV: 4, GATED_DELTA_NET: 6}
# The inputs whose contents decide an op's output shapes.
SHAPE_INPUTS: dict[str, tuple[int, ...]] = {
    **dict.fromkeys(("Reshape", "Expand", "Tile", "Squeeze", "Unsqueeze", "Split", "TopK", "OneHot"), (1,)),
    **dict.fromkeys(REDUCTIONS, (1,)),
    "ConstantOfShape": (0,),
    "Pad": (1, 3),
    "Range": (0, 1, 2),
    "Slice": (1, 2, 3, 4),
}
