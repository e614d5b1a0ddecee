"""Runs the programs beside transformers. scripts/compare-transformers describes and starts it."""

import argparse
import json
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import samples
import torch
import transformers
from huggingface_hub import snapshot_download
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM, AutoTokenizer

ROOT = Path(__file__).resolve().parents[2]
MODELS = ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct", "tiny"]
CHECKS = ["tokens", "logits", "training"]
MESHES = {"tp=1": 1, "tp=2": 2, "tp=3": 3}
TOLERANCE = 1e-3
PROMPT = "The quick brown fox jumps over the lazy dog, and then, in the year 1623, it"
CONTINUATION = 24
STEPS, BATCH, CONTEXT, RATE, WARM_UP = 10, 2, 32, 1e-4, 3


def run(ranks: int, program: str, *arguments: object) -> subprocess.CompletedProcess[str]:
    command = [ROOT / "scripts/launch", ranks, ROOT / "build/bin" / program, *arguments]
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
    if done.returncode != 0:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{done.stdout}{done.stderr}")
    return done


def generate(ranks: int, folder: Path, prompt: list[int], count: int, *more: object) -> Any:
    greedy = ["--ids", ",".join(map(str, prompt)), "--temperature", 0, "--ignore-end"]
    return run(ranks, "generate", folder, *greedy, "--tokens", count, *more)


def load(folder: Path, dtype: Any = torch.float32) -> Any:
    """In evaluation mode, so without dropout, as train_gpt is by default."""
    model, report = AutoModelForCausalLM.from_pretrained(
        folder, dtype=dtype, output_loading_info=True
    )
    faults = [key for keys in report.values() for key in keys if not key.endswith("attn.bias")]
    if faults:
        sys.exit(f"transformers does not load all of {folder}: {faults}")
    return model


def continue_greedily(model: Any, prompt: list[int], count: int) -> list[int]:
    model.generation_config = transformers.GenerationConfig(max_new_tokens=count, do_sample=False)
    tokens: list[int] = model.generate(torch.tensor([prompt]))[0, len(prompt) :].tolist()
    return tokens


def encode(folder: Path, text: str) -> list[int]:
    ids: list[int] = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids
    return ids


def loss_at(model: Any, tokens: list[int], step: int) -> Any:
    """On the passages that --in-order gives this step."""
    starts = [((step - 1) * BATCH + row) * CONTEXT for row in range(BATCH)]
    passages = torch.tensor([tokens[start : start + CONTEXT + 1] for start in starts])
    scores = model(passages[:, :-1]).logits
    return torch.nn.functional.cross_entropy(scores.flatten(0, 1), passages[:, 1:].flatten())


def fine_tune(folder: Path, tokens: list[int]) -> tuple[list[float], float]:
    """The loss of each step, and that of the step after."""
    model = load(folder)
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), fused=True)
    losses = []
    for step in range(1, STEPS + 1):
        loss = loss_at(model, tokens, step)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.param_groups[0]["lr"] = RATE * min(1, step / WARM_UP)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses, loss_at(model, tokens, STEPS + 1).item()


@dataclass
class Comparison:
    text_file: Path
    scratch: Path
    failures: int = 0

    @property
    def text(self) -> str:
        return self.text_file.read_bytes().decode("utf-8-sig").replace("\r\n", "\n")

    def judge(self, what: str, is_right: bool, detail: str) -> None:
        self.failures += not is_right
        print(f"  {'ok    ' if is_right else 'FAILED'}  {what}: {detail}", flush=True)

    def judge_close(self, what: str, got: Any, want: Any) -> None:
        error = np.abs(np.asarray(got) - np.asarray(want)).max()
        self.judge(what, error <= TOLERANCE, f"within {error:.1e}")

    def find(self, name: str) -> Path:
        if name == "tiny":
            samples.make_tiny_llama(self.scratch / name, self.text[:200_000])
            return self.scratch / name
        if Path(name).is_dir():
            return Path(name)
        wanted = ["*.json", "merges.txt", "model*.safetensors"]
        return Path(snapshot_download(name, allow_patterns=wanted, ignore_patterns=["*/*"]))

    def compare_tokens(self, what: str, folder: Path, reference: Path) -> None:
        """On the text and on an awkward one."""
        text = self.text + samples.awkward_text()
        source, result = self.scratch / "text", self.scratch / "tokens.bin"
        source.write_bytes(text.encode())
        run(1, "make_tokens", folder, source, result)
        is_narrow = np.fromfile(result, np.int32, count=2)[1] == 1
        got = np.fromfile(result, np.uint16 if is_narrow else np.uint32, offset=1024).tolist()
        want = encode(reference, text)
        self.judge(what, got == want, f"{len(got)} tokens, and tokenizers has {len(want)}")

    def other_tokenizers(self) -> None:
        for style in ["llama2", "metaspace"]:
            tokenizer = samples.trained_tokenizer(style, self.text[:200_000])
            description = json.loads(tokenizer.to_str())
            # Training could add the bytes only as special tokens.
            description["added_tokens"] = description["added_tokens"][256:]
            (self.scratch / "tokenizer.json").write_text(json.dumps(description))
            self.compare_tokens(style, self.scratch, self.scratch)

    def tokens(self, folder: Path) -> None:
        self.compare_tokens("tokenizer.json", folder, folder)
        if (folder / "merges.txt").exists() and load_config(folder)["model_type"] == "gpt2":
            older = Path(tempfile.mkdtemp(dir=self.scratch))
            for name in ["vocab.json", "merges.txt"]:
                shutil.copy(folder / name, older)
            self.compare_tokens("vocab.json and merges.txt", older, folder)

    def logits(self, folder: Path, meshes: dict[str, int] = MESHES, label: str = "") -> None:
        model, prompt = load(folder), encode(folder, PROMPT)
        with torch.no_grad():
            want = model(torch.tensor([prompt])).logits[0]
        continuation = continue_greedily(model, prompt, CONTINUATION)
        scores = self.scratch / "logits.npy"
        for mesh, ranks in meshes.items():
            printed = generate(ranks, folder, prompt, CONTINUATION, "--logits", scores).stdout
            self.judge_close(f"{label}logits on {mesh}", np.load(scores), want.numpy())
            got = json.loads(f"[{printed}]")
            self.judge(f"{label}continuation on {mesh}", got == continuation, f"{len(got)} tokens")

    def training(self, folder: Path) -> None:
        tokens = encode(folder, self.text)
        if len(tokens) <= (STEPS + 1) * BATCH * CONTEXT:
            sys.exit(f"{self.text_file} is too short: it has {len(tokens)} tokens")
        want, next_loss = fine_tune(folder, tokens)
        log, export = self.scratch / "log", self.scratch / "export"
        options = ["--data", self.text_file, "--in-order", "--val-batches", 0, "--sample", 0]
        options += ["--steps", STEPS, "--batch", BATCH, "--context", CONTEXT, "--log", log]
        options += ["--lr", RATE, "--warm-up", WARM_UP]
        for mesh, ranks in MESHES.items():
            exporting = ["--export", export] if ranks == max(MESHES.values()) else []
            run(ranks, "train_gpt", "--mesh", mesh, "--init", folder, *options, *exporting)
            got = [json.loads(line)["loss"] for line in log.read_text().splitlines()]
            self.judge_close(f"{STEPS} losses on {mesh}", got, want)
        exported = loss_at(load(export), tokens, STEPS + 1).item()
        self.judge_close("the export's next loss in transformers", exported, next_loss)
        ids = [AutoTokenizer.from_pretrained(place).encode(PROMPT) for place in (folder, export)]
        self.judge("the export's tokenizer", ids[0] == ids[1], f"{len(ids[1])} tokens")

    def new_model(self) -> None:
        export = self.scratch / "new"
        run(2, "train_gpt", "--fsdp", "--context", 128, "--steps", 20, "--export", export)
        self.logits(export, {"tp=1": 1}, "its ")
        ids = AutoTokenizer.from_pretrained(export).encode("déjà vu")
        self.judge("its tokenizer", ids == list("déjà vu".encode()), f"{len(ids)} tokens")

    def speed(self, folder: Path) -> None:
        """The median of three runs on all cores, in tokens/s after the first token."""
        prompt, count = encode(folder, PROMPT), 48

        def theirs(model: Any) -> float:
            started = time.perf_counter()
            continue_greedily(model, prompt, 1)
            first = time.perf_counter()
            continue_greedily(model, prompt, count)
            return (count - 1) / (time.perf_counter() - first - (first - started))

        def ours(ranks: int, flags: list[str]) -> float:
            printed = generate(ranks, folder, prompt, count, *flags).stderr
            return float(re.findall(r"([0-9.]+) tokens/s", printed)[0])

        cores = len(os.sched_getaffinity(0))
        torch.set_num_threads(cores)
        for dtype, flags in [(torch.float32, []), (torch.bfloat16, ["--bf16"])]:
            model = load(folder, dtype)
            continue_greedily(model, prompt, 2)
            rates = {"transformers": [theirs(model) for _ in range(3)]}
            for ranks in sorted({1, cores}):
                rates[f"tp={ranks}"] = [ours(ranks, flags) for _ in range(3)]
            shown = [f"{name} {statistics.median(runs):.1f}" for name, runs in rates.items()]
            print(f"  tokens/s in {dtype}: {', '.join(shown)}", flush=True)


def load_config(folder: Path) -> Any:
    return json.loads((folder / "config.json").read_text(encoding="utf-8-sig"))


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/compare-transformers")
    parser.add_argument("text", type=Path)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--only", type=lambda text: text.split(","), default=CHECKS)
    arguments = parser.parse_intermixed_args()
    if not set(arguments.only) <= {*CHECKS, "speed"}:
        parser.error(f"--only takes {', '.join(CHECKS)} and speed")
    if not arguments.text.is_file():
        parser.error(f"'{arguments.text}' is not a file")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()

    with tempfile.TemporaryDirectory() as scratch:
        comparison = Comparison(arguments.text, Path(scratch))
        for name in arguments.models:
            print(name, flush=True)
            folder = comparison.find(name)
            for check in arguments.only:
                getattr(comparison, check)(folder)
        if "tiny" in arguments.models and "tokens" in arguments.only:
            print("Tokenizers like Llama 2's", flush=True)
            comparison.other_tokenizers()
        if "tiny" in arguments.models and "training" in arguments.only:
            print("A model trained from scratch", flush=True)
            comparison.new_model()
    print(f"{comparison.failures} failed")
    sys.exit(comparison.failures > 0)


if __name__ == "__main__":
    main()
