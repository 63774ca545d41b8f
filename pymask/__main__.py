"""The demo: `python -m pymask`."""

import timeit

import torch

import pymask


def main() -> None:
    info = pymask.build_info()
    print(", ".join(f"{name}: {value}" for name, value in info.items()), f"(torch {torch.__version__})")

    valid = torch.tensor([[1, 1, 1, 1, 1, 1], [0, 0, 1, 1, 1, 1]])
    mask = pymask.sliding_window(3) & pymask.padding(valid)
    print(f"\n{mask}\n")
    pictures = [mask.draw(6, sample=sample).splitlines() for sample in range(len(valid))]
    for rows in zip(*pictures, strict=True):
        print(*rows, sep="    ")

    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    batch, length, window = 8, 2047, 1024
    input_ids = torch.zeros(batch, length, dtype=torch.int64, device=device)
    valid = (torch.arange(length) >= 100 * torch.arange(batch)[:, None]).long().to(device)

    def build(backend: str) -> torch.Tensor:
        bias = pymask.causal_mask(
            input_ids, valid, sliding_window=window, dtype=torch.bfloat16, backend=backend
        )
        if bias.is_cuda:
            torch.cuda.synchronize()
        return bias

    def milliseconds(backend: str) -> float:
        return 1e3 * min(timeit.repeat(lambda: build(backend), number=1, repeat=3))

    print(f"\n{batch} x {length} x {length}, left padding, window {window}, bfloat16, on {device}")
    if info["native"] and (info["cuda"] or device.type == "cpu"):
        if not torch.equal(build("native").view(torch.int16), build("python").view(torch.int16)):
            raise SystemExit("the kernel and the fallback disagree")
        print(f"native:   {milliseconds('native'):8.2f} ms, equal to the fallback bit for bit")
    print(f"fallback: {milliseconds('python'):8.2f} ms")


if __name__ == "__main__":
    main()
