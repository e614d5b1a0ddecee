"""Tokenizers, texts and a model that exercise what the published small models do not."""

import random
from pathlib import Path
from typing import Any

import torch
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, processors, trainers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

LLAMA3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def awkward_text() -> str:
    """Every kind of space, digit and script, special tokens and near misses, and long words."""
    generator = random.Random(0)
    pieces = [
        *map(chr, [*range(13), *range(14, 0x250), *range(0x2000, 0x2070)]),
        *["\rx", "\u180e", "\u3000", "\u2581", "\u0301", "\ufeff", "\u0663", "\u00bd", "\u2167"],
        *["日本語", "한국어", "Привет", "नमस्ते", "😀", "👩‍👩‍👧", "'s", "'LL", "'ſ", "12345", "3.14"],
        *["<|endoftext|>", "<|im_start|>", "<|endoftext", "<s>", "</s>", "<s"],
        *[" ", "  ", "\n", "\n\n", " \n ", "the", " the", "king"] * 40,
    ]
    mixture = "".join(generator.choices(pieces, k=60_000))
    letters = "".join(generator.choices("etaoinshr", k=50_000))
    return f" {mixture}{letters}{' ' * 5000}{'=' * 5000}"


def trained_tokenizer(style: str, text: str) -> Any:
    """A small tokenizer with the stages of Llama 3's, or of Llama 2's in either spelling."""
    if style == "llama3":
        tokenizer = Tokenizer(models.BPE(ignore_merges=True))
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
            [
                pre_tokenizers.Split(Regex(LLAMA3_WORDS), "isolated"),
                pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
            ]
        )
        extra = {"initial_alphabet": pre_tokenizers.ByteLevel.alphabet()}
        tokenizer.train_from_iterator(
            [text], trainers.BpeTrainer(vocab_size=1500, show_progress=False, **extra)
        )
    else:
        tokenizer = Tokenizer(models.BPE(byte_fallback=True))
        if style == "llama2":
            tokenizer.normalizer = normalizers.Sequence(
                [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
            )
        else:
            tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        extra = {"special_tokens": [f"<0x{byte:02X}>" for byte in range(256)]}
        trainer = trainers.BpeTrainer(
            vocab_size=1500, show_progress=False, limit_alphabet=300, **extra
        )
        tokenizer.train_from_iterator(text.splitlines(), trainer)
    tokenizer.add_special_tokens(["<s>", "</s>"])
    tokenizer.post_processor = processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", tokenizer.token_to_id("<s>"))]
    )
    return tokenizer


def make_tiny_llama(folder: Path, text: str) -> None:
    """Grouped and wide heads, biases, a head of its own, Llama 3's angles, and indexed files."""
    tokenizer = trained_tokenizer("llama3", text)
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    config = LlamaConfig(
        vocab_size=tokenizer.get_vocab_size() + 5,
        hidden_size=48,
        intermediate_size=100,
        num_hidden_layers=2,
        num_attention_heads=8,
        num_key_value_heads=4,
        head_dim=16,
        attention_bias=True,
        mlp_bias=True,
        max_position_embeddings=128,
        rope_theta=500.0,
        rope_scaling={
            "rope_type": "llama3",
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 64,
        },
    )
    torch.manual_seed(0)
    model = LlamaForCausalLM(config)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))
    model.save_pretrained(folder, max_shard_size="400KB")
