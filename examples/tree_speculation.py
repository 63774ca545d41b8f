"""Checks a whole tree of guessed tokens in each forward pass, and gives greedy decoding's tokens.

The guesses are the continuations that the last token has had earlier in the text. A draft model would
take the place of `draft`, and nothing else would change.
"""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

import pymask

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
PROMPT = "The cat sat on the mat. The dog sat on the rug. The cat ran to the door. The dog"
NEW_TOKENS, DEPTH = 24, 4

pymask.hf.enable()
tokenizer = AutoTokenizer.from_pretrained(NAME)
model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32, attn_implementation="pymask")
model.to(DEVICE).requires_grad_(False)


def draft(text: list[int]) -> tuple[list[int], list[int]]:
    """The nodes' tokens and parents. The root is the text's last token, which the cache still lacks."""
    nodes = {(-1, text[-1]): 0}
    for place in (place for place, token in enumerate(text[:-1]) if token == text[-1]):
        parent = 0
        for token in text[place + 1 : place + 1 + DEPTH]:
            parent = nodes.setdefault((parent, token), len(nodes))
    return [token for _, token in nodes], [parent for parent, _ in nodes]


def verify(tokens: list[int], parents: list[int], cache: DynamicCache) -> list[int]:
    """The tokens that the model agrees with, and one more. The cache keeps only their branch."""
    start, inputs = cache.get_seq_length(), torch.tensor([tokens], device=DEVICE)
    tree = pymask.tree(parents, start=start)
    positions = pymask.tree_positions(parents, start=start).to(DEVICE)
    # A model with a sliding window measures it on the positions of all tokens, cached ones too.
    all_positions = torch.cat([torch.arange(start, device=DEVICE), positions[0]])
    mask = pymask.hf.mask_for(model, tree, inputs, past_key_values=cache, position_ids=all_positions)
    logits = model(inputs, attention_mask=mask, position_ids=positions, past_key_values=cache).logits
    choices = logits[0].argmax(-1).tolist()

    branch = [0]
    for node, (token, parent) in enumerate(zip(tokens, parents, strict=True)):
        if parent == branch[-1] and token == choices[parent]:
            branch.append(node)
    kept = [*range(start), *(start + node for node in branch)]
    for layer in cache.layers:
        layer.keys, layer.values = layer.keys[:, :, kept], layer.values[:, :, kept]
    return [choices[node] for node in branch]


prompt = tokenizer(PROMPT).input_ids
text, cache, passes, most_branches = list(prompt), DynamicCache(), 0, 0
model(torch.tensor([prompt[:-1]], device=DEVICE), past_key_values=cache)
while len(text) < len(prompt) + NEW_TOKENS:
    tokens, parents = draft(text)
    text += verify(tokens, parents, cache)
    passes, most_branches = passes + 1, max(most_branches, len(tokens) - len(set(parents)) + 1)
text = text[: len(prompt) + NEW_TOKENS]

model.set_attn_implementation("sdpa")
inputs = torch.tensor([prompt], device=DEVICE)
greedy = model.generate(inputs, max_new_tokens=NEW_TOKENS, do_sample=False)[0].tolist()
assert text[: len(greedy)] == greedy
print(tokenizer.decode(text))
print(f"{NEW_TOKENS} tokens in {passes} passes, from trees of up to {most_branches} branches")
