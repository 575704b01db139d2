"""Trains a small Qwen3 on packed documents with transformers' `Trainer`, once on Headlong and once on `sdpa`.

Both runs start from the same weights and see the same batches, so their losses differ only through rounding. The
documents are the modules of Python's standard library (by the Python Software Foundation and its contributors), and
the tokenizer is learned from them, so nothing is downloaded. `Trainer` needs the package `accelerate`.
"""

import argparse
import gc
import itertools
import random
import statistics
import sysconfig
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import tokenizers
import torch
import transformers

import headlong as hl
from headlong.integrations.transformers import register

GPU = torch.cuda.is_available()
VOCABULARY = 16384 if GPU else 512
# On a GPU these are the layers of Qwen3-0.6B, which has 28.
SIZES = {"hidden_size": 1024, "intermediate_size": 3072, "num_attention_heads": 16, "num_key_value_heads": 8}
CPU_SIZES = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2, "num_key_value_heads": 1}

Row = dict[str, list[int]]


class Run(NamedTuple):
    losses: list[float]
    seconds: float  # of the median step
    peak_bytes: int


def packed_rows(count: int, context: int) -> list[Row]:
    """Lay the documents end to end, and cut them into rows. Positions start again with each document and each row."""
    library = Path(sysconfig.get_path("stdlib"))
    left_out = {"site-packages", "test"}
    files = sorted(file for file in library.rglob("*.py") if left_out.isdisjoint(file.relative_to(library).parts))
    random.Random(0).shuffle(files)
    texts, size = [], 0
    for file in itertools.cycle(files):
        texts.append(file.read_text("utf-8", errors="replace"))
        if (size := size + len(texts[-1])) > 6 * count * context:  # a token has about four characters
            break
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(texts, VOCABULARY, show_progress=False)

    documents = itertools.cycle(encoding.ids for encoding in tokenizer.encode_batch(texts))
    rows: list[Row] = []
    rest: list[int] = []
    for _ in range(count):
        row: Row = {"input_ids": [], "position_ids": [], "labels": []}
        while room := context - len(row["input_ids"]):
            while not rest:
                rest = next(documents)
            tokens, rest = rest[:room], rest[room:]
            row["input_ids"] += tokens
            row["position_ids"] += range(len(tokens))
            row["labels"] += [-100, *tokens[1:]]  # no token predicts the next document's first
        rows.append(row)
    return rows


class Clock(transformers.TrainerCallback):
    def __init__(self) -> None:
        self.times: list[float] = []

    def on_step_end(self, *arguments: Any, **keywords: Any) -> None:
        if GPU:
            torch.cuda.synchronize()
        self.times.append(time.perf_counter())


def train(implementation: str, rows: list[Row], options: argparse.Namespace) -> Run:
    gc.collect()  # the last run's model
    if GPU:
        torch.cuda.reset_peak_memory_stats()
    transformers.set_seed(0)
    config = transformers.Qwen3Config(
        vocab_size=VOCABULARY, num_hidden_layers=options.layers, use_cache=False, **(SIZES if GPU else CPU_SIZES)
    )
    with torch.device("cuda" if GPU else "cpu"):
        model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=implementation)
    clock = Clock()
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            max_steps=options.steps,
            per_device_train_batch_size=options.batch,
            learning_rate=3e-4,
            warmup_steps=10,
            bf16=GPU,
            use_cpu=not GPU,
            logging_steps=1,
            save_strategy="no",
            disable_tqdm=True,
        )
        trainer = transformers.Trainer(model, arguments, train_dataset=rows, callbacks=[clock])
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    seconds = statistics.median(end - start for start, end in itertools.pairwise(clock.times))
    return Run(losses, seconds, torch.cuda.max_memory_allocated() if GPU else 0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=40, help="(default: %(default)s)")
    parser.add_argument("--context", type=int, default=8192 if GPU else 256, help="tokens a row (default: %(default)s)")
    parser.add_argument("--batch", type=int, default=2, help="rows a step (default: %(default)s)")
    parser.add_argument("--layers", type=int, default=4 if GPU else 2, help="(default: %(default)s)")
    parser.add_argument("--beside", default="sdpa", help="the other implementation (default: %(default)s)")
    options = parser.parse_args()
    if min(options.steps, options.context) < 2 or min(options.batch, options.layers) < 1:
        parser.error("--steps and --context must be at least 2, and --batch and --layers at least 1")

    register()
    rows = packed_rows(options.steps * options.batch, options.context)
    documents = sum(row["position_ids"].count(0) for row in rows)
    device = torch.cuda.get_device_name() if GPU else "the CPU"
    print(f"{documents} documents in {len(rows)} rows of {options.context} tokens, on {device}")
    with hl.record() as calls:  # a run of its own, since recording takes time
        train("headlong", rows, options)
    print(calls, flush=True)

    curves = []
    for name in ("headlong", options.beside):
        run = train(name, rows, options)
        memory = f", and a peak of {run.peak_bytes / 2**30:.2f} GiB" if GPU else ""
        print(f"{name}: {run.seconds * 1e3:.1f} ms for the median step{memory}", flush=True)
        curves.append(torch.tensor(run.losses))
    print(f"step  headlong  {options.beside:>8}")
    for step, (ours, theirs) in enumerate(zip(*curves, strict=True), 1):
        if step in (1, options.steps) or step % 5 == 0:
            print(f"{step:4}  {ours:8.4f}  {theirs:8.4f}")
    print(f"Largest gap between the losses: {(curves[0] - curves[1]).abs().max():.2g}")


if __name__ == "__main__":
    main()
