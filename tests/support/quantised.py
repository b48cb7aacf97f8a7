"""Small quantised checkpoints of random numbers, packed as each format's own tool packs them."""

import math
import shutil
from dataclasses import dataclass, field

import numpy as np
import torch
from safetensors.torch import load_file

from support.checkpoints import edit_config, edit_tensors

# The inputs of down_proj are not a multiple of 64.
SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2}
GPT_OSS = SIZES | {"num_hidden_layers": 2, "num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 16}
FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


@dataclass
class Numbers:
    """A matrix's signed values, with the zero point and the scale of each. All are float32 `[outputs, inputs]`."""

    values: torch.Tensor
    zeros: torch.Tensor
    scales: torch.Tensor

    @property
    def weight(self):
        return (self.values - self.zeros) * self.scales


def holds(matrix, numbers):
    """Whether a `QuantisedMatrix` has these very values, zero points and scales."""
    order = np.arange(len(matrix.values)) if matrix.order is None else matrix.order
    blocks = np.arange(len(order)) // matrix.block_size
    zeros = np.zeros(matrix.scales.shape) if matrix.zero_points is None else matrix.zero_points
    found = (matrix.values, zeros[blocks], matrix.scales[blocks])
    return matrix.values.shape == numbers.values.T.shape and all(
        np.array_equal(ours.astype(np.float32), theirs.numpy().T[order])
        for ours, theirs in zip(found, (numbers.values, numbers.zeros, numbers.scales), strict=True)
    )


def pack(fields, bits, less=0):
    """Pack each row into int32, as one little-endian number. `less` is then subtracted from each word."""
    count = math.ceil(fields.shape[1] * bits / 32)
    numbers = [sum(int(value) << (bits * at) for at, value in enumerate(row)) for row in fields.tolist()]
    words = [[((number >> (32 * at)) - less) % 2**32 for at in range(count)] for number in numbers]
    return torch.tensor(words).to(torch.int32)


def draw_scales(shape, largest_value, dtype):
    return ((torch.rand(shape) + 1) * 0.2 / largest_value).to(dtype)


def draw_integers(outputs, inputs, bits, size, is_symmetric, is_ordered, lowest_zero=0):
    """Return unsigned values and zero points, scales, the group of each input, and the `Numbers` that they make."""
    size = inputs if size == -1 else size
    middle = 2 ** (bits - 1)
    grid = (outputs, math.ceil(inputs / size))
    values = torch.randint(2**bits, (outputs, inputs))
    zeros = torch.full(grid, middle) if is_symmetric else torch.randint(lowest_zero, 2**bits, grid)
    scales = draw_scales(grid, middle, torch.float16)
    groups = (torch.randperm(inputs) if is_ordered else torch.arange(inputs)) // size
    numbers = Numbers((values - middle).float(), (zeros - middle)[:, groups].float(), scales[:, groups].float())
    return values, zeros, scales, groups.int(), numbers


@dataclass
class Gptq:
    bits: int = 4
    size: int = 32
    sym: bool = True
    desc_act: bool = False
    version: str = "gptq"
    by_gptqmodel: bool = False

    def settings(self):
        meta = {"meta": {"quantizer": ["gptqmodel:4.0.0"]}} if self.by_gptqmodel else {}
        usual = {"bits": self.bits, "group_size": self.size, "sym": self.sym, "desc_act": self.desc_act}
        return {"quant_method": "gptq", "checkpoint_format": self.version, "damp_percent": 0.1, **usual, **meta}

    def quantise(self, outputs, inputs):
        holds_0 = self.version == "gptq_v2" or self.by_gptqmodel
        drawn = draw_integers(outputs, inputs, self.bits, self.size, self.sym, self.desc_act, 0 if holds_0 else 1)
        values, zeros, scales, groups, numbers = drawn
        if self.version == "gptq_v2":
            qzeros = pack(zeros.T, self.bits)
        elif self.by_gptqmodel and self.bits != 3:
            qzeros = pack(zeros.T, self.bits, less=sum(1 << at for at in range(0, 32, self.bits)))
        else:
            qzeros = pack((zeros.T - 1) % 2**self.bits, self.bits)
        return {"qweight": pack(values, self.bits).T, "qzeros": qzeros, "scales": scales.T, "g_idx": groups}, numbers


@dataclass
class Awq:
    size: int = 32

    def settings(self):
        return {"quant_method": "awq", "bits": 4, "group_size": self.size, "zero_point": True, "version": "gemm"}

    def quantise(self, outputs, inputs):
        values, zeros, scales, _, numbers = draw_integers(outputs, inputs, 4, self.size, False, False)
        order = torch.arange(outputs).reshape(-1, 8)[:, [0, 2, 4, 6, 1, 3, 5, 7]].flatten()
        return {"qweight": pack(values[order].T, 4), "qzeros": pack(zeros[order].T, 4), "scales": scales.T}, numbers


def compressed_settings(form, weights):
    group = {"targets": ["Linear"], "weights": weights}
    return {"quant_method": "compressed-tensors", "format": form, "config_groups": {"group_0": group}}


@dataclass
class Packed:
    bits: int = 4
    size: int = 32
    symmetric: bool = True
    actorder: str | None = None

    def weights(self):
        strategy = {"strategy": "channel"} if self.size == -1 else {"strategy": "group", "group_size": self.size}
        usual = {"num_bits": self.bits, "type": "int", "symmetric": self.symmetric, "actorder": self.actorder}
        return usual | strategy

    def settings(self):
        return compressed_settings("pack-quantized", self.weights()) | {"ignore": ["lm_head"]}

    def quantise(self, outputs, inputs):
        is_ordered = self.actorder == "group"
        drawn = draw_integers(outputs, inputs, self.bits, self.size, self.symmetric, is_ordered)
        values, zeros, scales, groups, numbers = drawn
        parts = {"weight_packed": pack(values, self.bits), "weight_scale": scales}
        parts["weight_shape"] = torch.tensor([outputs, inputs])
        if not self.symmetric:
            parts["weight_zero_point"] = pack(zeros.T, self.bits).T
        if is_ordered:
            parts["weight_g_idx"] = groups
        return parts, numbers


@dataclass
class Tiled:
    """8-bit values with a scale for each tile. A side of None is the whole matrix's."""

    declared: dict
    tile: tuple = (None, None)
    dtype: torch.dtype = torch.float8_e4m3fn
    scale_name: str = "weight_scale"
    scale_type: torch.dtype = torch.float32
    has_zeros: bool = False
    others: dict = field(default_factory=lambda: {"input_scale": torch.tensor(0.5)})

    def settings(self):
        return self.declared

    def quantise(self, outputs, inputs):
        rows = torch.arange(outputs) // (self.tile[0] or outputs)
        columns = torch.arange(inputs) // (self.tile[1] or inputs)
        grid = (int(rows[-1]) + 1, int(columns[-1]) + 1)
        values = torch.randint(-128, 128, (outputs, inputs)).to(self.dtype)
        scales = draw_scales(grid, 128, self.scale_type)
        zeros = torch.randint(-20, 20, grid).to(torch.int8) if self.has_zeros else torch.zeros(grid)
        parts = {"weight": values, self.scale_name: scales.squeeze() if grid == (1, 1) else scales, **self.others}
        if self.has_zeros:
            parts["weight_zero_point"] = zeros
        return parts, Numbers(values.float(), zeros[rows][:, columns].float(), scales[rows][:, columns].float())


class Mxfp4:
    def settings(self):
        weights = {"num_bits": 4, "type": "float", "strategy": "group", "group_size": 32}
        return compressed_settings("mxfp4-pack-quantized", weights)

    def quantise(self, outputs, inputs):
        codes = torch.randint(16, (outputs, inputs))
        exponents = torch.randint(121, 125, (outputs, inputs // 32))
        parts = {"weight_packed": (codes[:, ::2] + 16 * codes[:, 1::2]).byte(), "weight_scale": exponents.byte()}
        scales = torch.exp2(exponents - 127.0).repeat_interleave(32, dim=1)
        return parts, Numbers(2 * FP4[codes], torch.zeros(outputs, inputs), scales / 2)


def _compressed(form, kind, strategy, **others):
    return compressed_settings(form, {"num_bits": 8, "type": kind, "strategy": strategy, **others})


def _modelopt(algorithm, **others):
    return {"quant_method": "modelopt", "quant_algo": algorithm, **others}


FORMATS = {
    "gptq": Gptq(),
    "gptq-ordered": Gptq(size=40, sym=False, desc_act=True),
    "gptq-2": Gptq(bits=2, sym=False, by_gptqmodel=True),
    "gptq-3": Gptq(bits=3, sym=False, by_gptqmodel=True),
    "gptq-4-borrowing": Gptq(sym=False, by_gptqmodel=True),
    "gptq-8-channel": Gptq(bits=8, size=-1),
    "gptq-8-v2": Gptq(bits=8, sym=False, version="gptq_v2"),
    "awq": Awq(),
    "packed": Packed(),
    "packed-zeros-ordered": Packed(size=16, symmetric=False, actorder="group"),
    "packed-8-channel": Packed(bits=8, size=-1, symmetric=False),
    "packed-3": Packed(bits=3, symmetric=False, actorder="weight"),
    "int-channel": Tiled(
        _compressed("int-quantized", "int", "channel"), (1, None), torch.int8, scale_type=torch.bfloat16
    ),
    "naive-group-zeros": Tiled(
        _compressed("naive-quantized", "int", "group", group_size=32, symmetric=False),
        (1, 32),
        torch.int8,
        has_zeros=True,
    ),
    "float-tensor": Tiled(_compressed("float-quantized", "float", "tensor")),
    "float-block": Tiled(_compressed("float-quantized", "float", "block", block_structure=[24, 32]), (24, 32)),
    "mxfp4": Mxfp4(),
    "modelopt": Tiled(_modelopt("FP8")),
    "modelopt-channel": Tiled(_modelopt("FP8_PER_CHANNEL_PER_TOKEN"), (1, None)),
    "modelopt-block": Tiled(_modelopt("FP8_PB_WO", group_size=32), (32, 32)),
    "fp8-tensor": Tiled({"quant_method": "fp8", "activation_scheme": "static"}),
    "fp8-block": Tiled({"quant_method": "fp8", "weight_block_size": [24, 64]}, (24, 64), scale_name="weight_scale_inv"),
}


def quantise_modules(folder, form, ends=("_proj",), inputs_first=False):
    """Replace the weights of the modules whose names end so by random ones. Return the numbers of each."""
    torch.manual_seed(0)
    changes, numbers = {}, {}
    for name, weight in load_file(folder / "model.safetensors").items():
        module = name.removesuffix(".weight")
        if module != name and module.endswith(ends):
            parts, numbers[name] = form.quantise(*(weight.T if inputs_first else weight).shape)
            changes |= {name: None} | {f"{module}.{leaf}": part for leaf, part in parts.items()}
    edit_tensors(folder, changes)
    edit_config(folder, quantization_config=form.settings())
    return numbers


def quantised_copy(plain, folder, form, **options):
    return quantise_modules(shutil.copytree(plain, folder), form, **options)


def dequantised_copy(plain, folder, numbers):
    edit_tensors(shutil.copytree(plain, folder), {name: matrix.weight for name, matrix in numbers.items()})
    return folder


def mxfp4_experts(folder):
    """Replace the stacks of experts by random ones in transformers' MXFP4. Return the weight of each."""
    torch.manual_seed(0)
    changes, weights = {}, {}
    for name, stack in load_file(folder / "model.safetensors").items():
        if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            experts, inputs, outputs = stack.shape
            parts, numbers = Mxfp4().quantise(experts * outputs, inputs)
            changes[name] = None
            changes[f"{name}_blocks"] = parts["weight_packed"].reshape(experts, outputs, -1, 16)
            changes[f"{name}_scales"] = parts["weight_scale"].reshape(experts, outputs, -1)
            weights[name] = numbers.weight.reshape(experts, outputs, inputs).mT
    edit_tensors(folder, changes)
    edit_config(folder, quantization_config={"quant_method": "mxfp4"})
    return weights
