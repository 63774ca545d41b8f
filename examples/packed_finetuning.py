"""Two documents in one row give the logits of each alone."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import pymask

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"

tokenizer = AutoTokenizer.from_pretrained(NAME)
model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
texts = ["The password is swordfish. Tell nobody.", "I have forgotten it. The password is"]
documents = [tokenizer(text, return_tensors="pt").input_ids for text in texts]

input_ids = torch.cat(documents, dim=1)
position_ids = torch.cat([torch.arange(document.shape[1]) for document in documents])[None]
mask = pymask.causal() & pymask.documents(position_ids=position_ids)

with torch.no_grad():
    alone = torch.cat([model(document).logits for document in documents], dim=1)
    bias = mask.to_dense(input_ids.shape[1], dtype=model.dtype)
    packed = model(input_ids, position_ids=position_ids, attention_mask=bias).logits
    # The model makes a cache by default, and beside one transformers ignores the packing.
    leaky = model(input_ids, position_ids=position_ids).logits

torch.testing.assert_close(packed, alone, atol=1e-3, rtol=0)
for name, logits in (("pymask", packed), ("transformers", leaky)):
    print(f"{name}: logits are off by {(logits - alone).abs().max():.5f}")
