"""Tiny transformers models and tokenizers, built from configs."""

import json
import random

import tokenizers
import torch
import transformers

START, END = "<|im_start|>", "<|im_end|>"
CHAT_ML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SIZES = {"vocab_size": 258, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 256}


def byte_tokenizer(template=CHAT_ML):
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {token: index for index, token in enumerate([*alphabet, END, START])}
    special = {"eos_token": END, "unk_token": END, "bos_token": START, "pad_token": END}
    return transformers.GPT2Tokenizer(vocab=vocabulary, merges=[], chat_template=template, **special)


def save_llama(folder, seed=0, **sizes):
    """Write a Llama with tied weights, whose tokens are bytes, and return its folder."""
    byte_tokenizer().save_pretrained(folder)
    torch.manual_seed(seed)
    config = transformers.LlamaConfig(**SIZES | sizes, tie_word_embeddings=True, initializer_range=0.2)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    return str(folder)


def sentences(count, seed=0):
    draw, words = random.Random(seed), ["the", "rain", "falls", "on", "a", "quiet", "town", "and", "stops", "café"]
    return [" ".join(draw.choices(words, k=draw.randint(1, 6))) for _ in range(count)]


def write_jsonl(path, records):
    path.write_text("".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records), "utf-8")
    return str(path)
