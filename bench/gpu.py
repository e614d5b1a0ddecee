"""Prints workloads that fill a GPU, for one rank.

Each `clone` row copies as many elements as the rows of its dtype have, and so measures the
bandwidth that they can be held against.
"""

from collections.abc import Iterator
from itertools import product

from records import Record, print_record

ELEMENTS = 1 << 27
ROW_LENGTHS = (256, 1024, 4096, 50_257, 262_144)


def tensor(shape: list[int], dtype: str, **more: int) -> Record:
    return {"shape": shape, "dtype": dtype, "placements": ["S0"], **more}


def workload(name: str, group: str, op: str, args: Record, backward: bool = False) -> Record:
    name += ".bwd" if backward else ""
    return {"id": name, "group": group, "op": op, "mesh": [1], "args": args, "backward": backward}


def along_rows() -> Iterator[Record]:
    for dtype, length, backward in product(("f32", "bf16"), ROW_LENGTHS, (False, True)):
        rows = ELEMENTS // length
        x = tensor([rows, length], dtype)
        weight = tensor([length], dtype) | {"placements": ["R"]}
        calls: dict[str, Record] = {
            "softmax": {"input": x, "dim": -1},
            "layer_norm": {
                "input": x,
                "normalized_shape": [length],
                "weight": weight,
                "bias": weight,
            },
            "cross_entropy": {"input": x, "target": tensor([rows], "i64", high=length)},
            "sum": {"input": x, "dim": [1]},
            "vector_norm": {"input": x, "dim": [1]},
            "bias_gelu_residual": {"input": x, "bias": weight, "residual": x},
        }
        for op, args in calls.items():
            yield workload(f"{op}.{dtype}.{length}", "rows", op, args, backward)


def others() -> Iterator[Record]:
    for dtype in ("f32", "bf16"):
        yield workload(f"clone.{dtype}", "rows", "clone", {"input": tensor([ELEMENTS], dtype)})
    matrices = [tensor([4096, 2048], "f32", repeat=16)]
    yield workload("adamw", "model", "adamw", {"params": matrices})
    for k in (1, 8, 64, 256):
        scores = {"input": tensor([256, 128_256], "f32"), "k": k}
        yield workload(f"topk.{k}", "model", "topk", scores)
    small = tensor([8, 8], "f32")
    yield workload("add.tiny", "model", "add", {"input": small, "other": small})
    for size, backward in product((64, 128), (False, True)):
        heads = tensor([16, 12, 1024, size], "bf16")
        args = {"query": heads, "key": heads, "value": heads, "is_causal": True}
        yield workload(f"attention.{size}", "model", "scaled_dot_product_attention", args, backward)
    sizes = {"layers": 12, "heads": 12, "width": 768, "vocab": 50_304, "batch": 16, "seq": 1024}
    yield workload("gpt2_step", "model", "gpt2_step", sizes | {"parallel": "ddp", "bf16": True})


if __name__ == "__main__":
    for record in (*along_rows(), *others()):
        print_record(record)
