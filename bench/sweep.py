"""Prints workloads that call every op of the registry on plain tensors, in many ways.

It fails if the registry has an op that no workload calls.
"""

import argparse
import json
import math
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

from records import Record, print_record

Shape = list[int]

# All but the first have about a million elements.
SHAPES = {
    "small": [4, 16, 32],
    "large": [32, 64, 512],
    "transposed": [32, 64, 512],
    "prime": [37, 53, 509],
    "short": [149_993, 7],
}
EVERY_LAYOUT = ("small", "large", "transposed")
DIMS = {
    "small": {"first": 0, "last": 2},
    "large": {"first": 0, "middle": 1, "last": 2},
    "transposed": {"middle": 1, "last": 2},
    "prime": {"middle": 1, "last": 2},
    "short": {"first": 0, "last": 1},
}

ANY: Record = {}
POSITIVE = {"low": 0.5, "high": 4}
UNIT = {"low": -0.9, "high": 0.9}
NEAR_ONE = {"low": 0.99, "high": 1.01}
BITS = {"dtype": "i32", "high": 16}
MASK = {"dtype": "bool"}


@dataclass(frozen=True)
class Call:
    op: str
    layout: str  # A key of SHAPES.
    args: Record
    variant: str = ""
    differentiable: bool = True


def tensor(shape: Shape, kind: Record = ANY, layout: str = "") -> Record:
    """Without a dtype in `kind`, it takes each floating one in turn."""
    return {"shape": shape, **kind, **({"transposed": True} if layout == "transposed" else {})}


def operand(layout: str, kind: Record = ANY) -> Record:
    return tensor(SHAPES[layout], kind, layout)


def indices(shape: Shape, bound: int) -> Record:
    return tensor(shape, {"dtype": "i64", "high": bound})


def pointwise() -> Iterator[Call]:
    """Only the first tensor is transposed, so that operands disagree."""
    smooth = """abs atan cos cosh erf erfc exp expm1 gelu hardshrink hardsigmoid hardswish hardtanh
        leaky_relu neg relu relu6 sigmoid silu sin sinh softplus softsign tan tanh tanhshrink
        ceil floor round sign trunc clone contiguous tril triu dropout"""
    table: list[tuple[str, dict[str, Record], Record, bool]] = [
        (smooth, {"input": ANY}, {}, True),
        ("lgamma log log10 log1p log2 reciprocal rsqrt sqrt", {"input": POSITIVE}, {}, True),
        ("acos asin", {"input": UNIT}, {}, True),
        ("gelu", {"input": ANY}, {"approximate": "tanh"}, True),
        ("threshold", {"input": ANY}, {"threshold": 0.1, "value": -1.0}, True),
        ("clamp", {"input": ANY}, {"min": -0.5, "max": 0.5}, True),
        ("to", {"input": ANY}, {"dtype": "f16"}, True),
        ("add atan2 maximum minimum mul rsub sub", {"input": ANY, "other": ANY}, {}, True),
        ("div fmod remainder", {"input": ANY, "other": POSITIVE}, {}, True),
        ("pow", {"input": POSITIVE, "exponent": ANY}, {}, True),
        ("pow", {"input": ANY}, {"exponent": 3}, True),
        ("addcmul", {"input": ANY, "tensor1": ANY, "tensor2": ANY}, {}, True),
        ("lerp", {"input": ANY, "end": ANY, "weight": UNIT}, {}, True),
        ("masked_fill", {"input": ANY, "mask": MASK}, {"value": -1.0}, True),
        ("where", {"input": ANY, "other": ANY, "condition": MASK}, {}, True),
        ("isnan", {"input": ANY}, {}, False),
        ("eq ge gt le lt ne", {"input": ANY, "other": ANY}, {}, False),
        ("logical_not", {"input": MASK}, {}, False),
        ("logical_and logical_or logical_xor", {"input": MASK, "other": MASK}, {}, False),
        ("bitwise_not", {"input": BITS}, {}, False),
        ("bitwise_and bitwise_or bitwise_xor", {"input": BITS, "other": BITS}, {}, False),
        ("bitwise_left_shift bitwise_right_shift", {"input": BITS, "other": BITS}, {}, False),
    ]
    seen = set()
    for (ops, kinds, options, differentiable), layout in product(table, EVERY_LAYOUT):
        tensors = {name: tensor(SHAPES[layout], kind) for name, kind in kinds.items()}
        tensors["input"] = operand(layout, kinds["input"])
        for op in ops.split():
            variant = "-".join(map(str, options.values())) if (op, layout) in seen else ""
            seen.add((op, layout))
            yield Call(op, layout, tensors | options, variant, differentiable)
    for op, layout in product(("add", "mul"), ("large", "prime", "short")):
        *leading, last = SHAPES[layout]
        for variant, shape in {"row": [last], "column": [*leading, 1]}.items():
            yield Call(op, layout, {"input": operand(layout), "other": tensor(shape)}, variant)


def along(layout: str, name: str, dim: int) -> Iterator[Call]:
    shape = SHAPES[layout]
    x = {"input": operand(layout), "dim": dim}
    smooth = """amax amin cumsum log_softmax logsumexp max_dim mean min_dim softmax sort std sum
        var var_mean vector_norm"""
    for op in smooth.split():
        yield Call(op, layout, x, name)
    for op in ("argmax", "argmin"):
        yield Call(op, layout, x, name, differentiable=False)
    for op in ("all", "any"):
        yield Call(op, layout, x | {"input": operand(layout, MASK)}, name, differentiable=False)
    yield Call("prod", layout, x | {"input": operand(layout, NEAR_ONE)}, name)
    yield Call("topk", layout, x | {"k": min(8, shape[dim] // 2)}, name)
    anywhere = {"index": indices(shape, shape[dim])}
    yield Call("gather", layout, x | anywhere, name)
    yield Call("scatter_add", layout, x | anywhere | {"src": tensor(shape)}, name)
    yield Call("index_select", layout, x | {"index": indices([shape[dim]], shape[dim])}, name)
    for op in ("cat", "stack"):
        yield Call(op, layout, {"tensors": [operand(layout), tensor(shape)], "dim": dim}, name)


def reductions() -> Iterator[Call]:
    for layout, dims in DIMS.items():
        for name, dim in dims.items():
            yield from along(layout, name, dim)
    for layout in EVERY_LAYOUT:
        x = {"input": operand(layout)}
        for op in ("max", "mean", "min", "std", "sum", "vector_norm"):
            yield Call(op, layout, x, "all")
        yield Call("argmax", layout, x, "all", differentiable=False)
        yield Call("foreach_norm", layout, {"tensors": [operand(layout), tensor([512])]})
        yield Call("mse_loss", layout, x | {"target": tensor(SHAPES[layout])})
    yield Call("sort", "large", {"input": tensor([1 << 17])}, "all")


def views() -> Iterator[Call]:
    for layout in EVERY_LAYOUT:
        a, b, c = SHAPES[layout]
        table: dict[str, Record] = {
            "chunk": {"chunks": 4, "dim": 2},
            "expand": {"size": [2, a, b, c]},
            "flatten": {"start_dim": 1},
            "narrow": {"dim": 1, "start": 1, "length": b // 2},
            "permute": {"dims": [2, 0, 1]},
            "reshape": {"shape": [a * b, c]},
            "select": {"dim": 1, "index": 3},
            "slice": {"dim": 2, "start": 1, "end": c, "step": 2},
            "split": {"split_size": a // 2, "dim": 0},
            "split_with_sizes": {"split_sizes": [1, b - 1], "dim": 1},
            "squeeze": {"input": tensor([a, 1, b, c], layout=layout), "dim": [1]},
            "transpose": {"dim0": 0, "dim1": 2},
            "unsqueeze": {"dim": 1},
        }
        for op, args in table.items():
            yield Call(op, layout, {"input": operand(layout)} | args)


def layers() -> Iterator[Call]:
    for layout, shape in SHAPES.items():
        rows, width = math.prod(shape[:-1]), shape[-1]
        scaled = {"input": operand(layout), "normalized_shape": [width], "weight": tensor([width])}
        yield Call("rms_norm", layout, scaled)
        yield Call("layer_norm", layout, scaled | {"bias": tensor([width])})
        table = tensor([rows, width], layout=layout)
        yield Call("embedding", layout, {"input": indices([rows], rows), "weight": table})

        # Dimension 1 holds the channels or classes.
        variants = {"2d": [rows, width]} | ({"3d": shape} if len(shape) == 3 else {})
        for variant, sizes in variants.items():
            x = {"input": tensor(sizes, layout=layout)}
            channels = sizes[1:2]
            affine = x | {"weight": tensor(channels), "bias": tensor(channels)}
            running = {"running_mean": tensor(channels), "running_var": tensor(channels, POSITIVE)}
            yield Call("batch_norm", layout, affine | {"training": True}, variant)
            yield Call("batch_norm", layout, affine | running, f"{variant}-eval", False)
            target = {"target": indices(sizes[:1] + sizes[2:], sizes[1])}
            for op in ("cross_entropy", "nll_loss"):
                yield Call(op, layout, x | target, variant)


def linear_algebra() -> Iterator[Call]:
    products = {
        "small": (16, 32, 24),
        "large": (512, 512, 512),
        "transposed": (512, 512, 512),
        "prime": (509, 257, 383),
        "short": (32_749, 7, 16),
    }
    for layout, (m, k, n) in products.items():
        left, right, bias = tensor([m, k], layout=layout), tensor([k, n]), tensor([n])
        yield Call("matmul", layout, {"input": left, "other": right})
        yield Call("addmm", layout, {"input": bias, "mat1": left, "mat2": right})
        yield Call("linear", layout, {"input": left, "weight": tensor([n, k]), "bias": bias})
    for layout, shape in SHAPES.items():
        x = {"input": operand(layout)}
        yield Call("matmul", layout, x | {"other": tensor(shape[-1:])}, "vector")
        if len(shape) == 3:
            yield Call("matmul", layout, x | {"other": tensor([*shape[::2], 32])}, "batched")

    heads = {
        "small": [1, 2, 16, 16],
        "large": [2, 4, 256, 64],
        "transposed": [2, 4, 256, 64],
        "prime": [2, 3, 251, 40],
        "short": [128, 8, 7, 32],
    }
    for (layout, shape), variant in product(heads.items(), ("full", "causal")):
        args: Record = {name: tensor(shape, layout=layout) for name in ("query", "key", "value")}
        args["is_causal"] = variant == "causal"
        yield Call("scaled_dot_product_attention", layout, args, variant)

    # Neither library factors bf16.
    matrices = {
        "small": [12, 8],
        "large": [192, 192],
        "transposed": [192, 192],
        "prime": [1021, 61],
        "short": [256, 7, 7],
    }
    for layout, shape in matrices.items():
        a = {"A": tensor(shape, {"dtype": "f32"}, layout)}
        yield Call("qr", layout, a)
        yield Call("svd", layout, a | {"full_matrices": False})
        yield Call("svdvals", layout, a)


def convolutions() -> Iterator[Call]:
    images = {
        "small": [2, 4, 8, 8],
        "large": [4, 64, 28, 28],
        "transposed": [4, 64, 28, 28],
        "prime": [3, 31, 37, 41],
        "short": [16, 128, 7, 7],
    }
    for layout, shape in images.items():
        c = shape[1]
        x = {"input": tensor(shape, layout=layout)}
        filters: dict[str, tuple[Shape, Record]] = {
            "3x3": ([c, c, 3, 3], {"padding": [1, 1]}),
            "1x1": ([c, c, 1, 1], {}),
            "strided": ([c, c, 3, 3], {"stride": [2, 2]}),
            "depthwise": ([c, 1, 3, 3], {"padding": [1, 1], "groups": c}),
        }
        for variant, (weight, options) in filters.items():
            parameters = {"weight": tensor(weight), "bias": tensor([c])}
            yield Call("conv2d", layout, x | parameters | options, variant)
        for side in (1, 4):
            yield Call("adaptive_avg_pool2d", layout, x | {"output_size": [side] * 2}, f"to{side}")


def with_dtype(value: object, dtype: str) -> object:
    if isinstance(value, list):
        return [with_dtype(item, dtype) for item in value]
    return {"dtype": dtype} | value if isinstance(value, dict) else value


def workloads(call: Call, family: str) -> Iterator[Record]:
    typed = {
        dtype: {name: with_dtype(value, dtype) for name, value in call.args.items()}
        for dtype in ("f32", "bf16")
    }
    if typed["f32"] == typed["bf16"]:
        first = next(iter(call.args.values()))
        typed = {first["dtype"]: call.args}
    for (dtype, args), backward in product(typed.items(), {False, call.differentiable}):
        parts = (call.op, dtype, call.layout, call.variant, "bwd" if backward else "")
        yield {
            "id": ".".join(filter(None, parts)),
            "group": family,
            "tags": [call.layout, dtype, "backward" if backward else "forward"],
            "op": call.op,
            "args": args,
            "backward": backward,
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tessera", help="the program, such as build/bin/tessera")
    listing = subprocess.check_output([parser.parse_args().tessera, "ops", "--json"])
    families = {op["name"]: op["family"] for op in json.loads(listing)}
    sources = (pointwise, reductions, views, layers, linear_algebra, convolutions)
    calls = [call for source in sources for call in source()]
    if missing := families.keys() - {call.op for call in calls}:
        raise SystemExit(f"bench/sweep.py has no workload for: {', '.join(sorted(missing))}")
    for call in calls:
        for workload in workloads(call, families[call.op]):
            print_record(workload)


if __name__ == "__main__":
    main()
