"""Fine-tunes on documents packed into one row. The loss equals that of the documents run alone."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorWithFlattening

import pymask

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TEXTS = [
    "The password is swordfish. Tell nobody.",
    "I have forgotten it. The password is swordfish.",
    "A mask says which keys each query may see.",
]

pymask.hf.enable()
tokenizer = AutoTokenizer.from_pretrained(NAME)
model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32, attn_implementation="pymask")
model.to(DEVICE).requires_grad_(False).model.layers[-4:].requires_grad_(True)
optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], lr=1e-4)
documents = [tokenizer(text) for text in TEXTS]
# Some models pass only the boundaries to their attention, and not the position ids.
batch = DataCollatorWithFlattening(return_flash_attn_kwargs=True)(documents)
batch = {name: value.to(DEVICE) if torch.is_tensor(value) else value for name, value in batch.items()}


@torch.no_grad()
def loss_alone() -> torch.Tensor:
    """The mean over every predicted token, under transformers' own attention."""
    model.set_attn_implementation("sdpa")
    rows = [torch.tensor([document.input_ids], device=DEVICE) for document in documents]
    total = sum(model(row, labels=row).loss * (row.shape[1] - 1) for row in rows)
    return total / sum(row.shape[1] - 1 for row in rows)


# The model makes a cache by default, and beside one transformers lets the documents see each other.
with torch.no_grad():
    model.set_attn_implementation("sdpa")
    leak = (model(**batch).loss - loss_alone()).abs()
print(f"under sdpa, the packed loss is off by {leak:.3f}")

losses = []
for step in range(2):
    alone = loss_alone()
    model.set_attn_implementation("pymask")
    loss = model(**batch).loss
    torch.testing.assert_close(loss, alone, atol=1e-4, rtol=0)
    print(f"step {step}: the loss is {loss:.4f} packed, and {alone:.4f} alone")
    losses.append(loss.item())
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
