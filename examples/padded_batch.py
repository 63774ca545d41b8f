"""A tokenizer's left-padded batch goes through pymask.causal_mask into a pretrained model."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import pymask

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

tokenizer = AutoTokenizer.from_pretrained(NAME, padding_side="left")
model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32).to(DEVICE)
batch = tokenizer(["Masks are", "The capital of France, on the Seine, is"], padding=True, return_tensors="pt")
batch = batch.to(DEVICE)

mask = pymask.causal_mask(batch.input_ids, batch.attention_mask, dtype=model.dtype, backend="native")

with torch.no_grad():
    ours = model(batch.input_ids, attention_mask=mask).logits
    theirs = model(batch.input_ids, attention_mask=batch.attention_mask).logits

real = batch.attention_mask.bool()
assert not real.all()
assert torch.equal(ours[real], theirs[real])
print(f"mask {list(mask.shape)}: the logits of all {real.sum()} real tokens are identical")
