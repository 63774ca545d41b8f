"""A policy-gradient step on several answers to one prompt, in which the prompt is computed once.

Its gradients are those of a batch that repeats the prompt for each answer.
"""

import time
from collections.abc import Callable

import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer

import pymask as pm

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
PROMPT = (
    "A baker sells seven loaves each hour, and her shop is open for six hours. " * 8 + "In a day she sells"
)
ANSWERS = {
    " 42 loaves.": 1.0,
    " 13 loaves of bread.": -1.0,
    " forty-two.": 1.0,
    " none.": -1.0,
    " 42.": 1.0,
    " six.": -1.0,
}

tokenizer = AutoTokenizer.from_pretrained(NAME)
model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32, use_cache=False).to(DEVICE)
prompt, answers = tokenizer(PROMPT).input_ids, tokenizer(list(ANSWERS)).input_ids
targets = torch.tensor([token for answer in answers for token in answer], device=DEVICE)
rewards = torch.tensor(
    [reward for answer, reward in zip(answers, ANSWERS.values(), strict=True) for _ in answer], device=DEVICE
)


def shared() -> torch.Tensor:
    """The logits that predict each token of the answers."""
    mask, position_ids, previous = pm.shared_prompts([len(prompt)], [[len(answer) for answer in answers]])
    row = torch.cat([torch.tensor(prompt, device=DEVICE), targets])[None]
    with pm.hf.attach(model, mask):
        states = model.model(row, position_ids=position_ids.to(DEVICE)).last_hidden_state
    return model.lm_head(states[0, previous[0, len(prompt) :]])


def separate() -> torch.Tensor:
    rows = torch.nn.utils.rnn.pad_sequence(
        [torch.tensor(prompt + answer) for answer in answers], batch_first=True
    )
    states = model.model(rows.to(DEVICE)).last_hidden_state[:, len(prompt) - 1 :]
    return model.lm_head(torch.cat([own[: len(answer)] for own, answer in zip(states, answers, strict=True)]))


def step(logits: Callable[[], torch.Tensor]) -> tuple[float, torch.Tensor]:
    began = time.perf_counter()
    model.zero_grad()
    loss = (F.cross_entropy(logits(), targets, reduction="none") * rewards).mean()
    loss.backward()
    loss.item()  # it waits for a GPU
    return time.perf_counter() - began, torch.cat([weight.grad.flatten() for weight in model.parameters()])


(slow, expected), (fast, gradients) = step(separate), step(shared)
error = float((gradients - expected).norm() / expected.norm())
assert error < 1e-3
torch.optim.SGD(model.parameters(), lr=1e-3).step()
print(f"The shared prompt was {slow / fast:.1f}x as fast, and its gradients differ by {error:.0e}")
