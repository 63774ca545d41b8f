"""A pretrained model generates under attention sinks and a window for each head, from a padded batch.

Every head keeps the first four real tokens in sight. Two of the three heads of keys see only a short
window beside those. The reference runs each prompt alone, without a cache, under the dense mask.
"""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import pymask as pm

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
PROMPTS = [
    "The lighthouse keeper climbed the stairs each evening, lit the lamp, and wrote in his book that",
    "Three things that every traveller needs are",
]
WINDOWS, NEW_TOKENS = (6, 12, 64), 8

tokenizer = AutoTokenizer.from_pretrained(NAME, padding_side="left")
model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32).to(DEVICE).requires_grad_(False)
batch = tokenizer(PROMPTS, padding=True, return_tensors="pt").to(DEVICE)
mask = pm.per_head([pm.sliding_window(size, sinks=4) for size in WINDOWS])


def generate() -> list[list[int]]:
    output = model.generate(**batch, max_new_tokens=NEW_TOKENS, do_sample=False, eos_token_id=None)
    return output[:, -NEW_TOKENS:].tolist()


def without_cache(prompt: str) -> list[int]:
    tokens, groups = tokenizer(prompt).input_ids, model.config.num_attention_heads // len(WINDOWS)
    for _ in range(NEW_TOKENS):
        dense = mask.to_dense(len(tokens), device=DEVICE).repeat_interleave(groups, 1)
        logits = model(torch.tensor([tokens], device=DEVICE), attention_mask=dense, use_cache=False).logits
        tokens.append(int(logits[0, -1].argmax()))
    return tokens[-NEW_TOKENS:]


with pm.hf.attach(model, mask):
    generated = generate()

plain, reference = generate(), [without_cache(prompt) for prompt in PROMPTS]
assert generated == reference
for prompt, tokens in zip(PROMPTS, generated, strict=True):
    print(prompt + tokenizer.decode(tokens))
