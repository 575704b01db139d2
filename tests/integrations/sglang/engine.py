"""Starts SGLang's `Engine` in a process of its own. Forks take the imports along, which saves 20 seconds a start."""

import json
import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
import traceback
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import torch
from sglang.srt.entrypoints.engine import Engine

DEFAULTS = {
    "attention_backend": "headlong",
    "device": "cpu",
    "dtype": "float32",
    "skip_tokenizer_init": True,
    "max_total_tokens": 1024,
    "mem_fraction_static": 0.5,
    "max_running_requests": 8,
    "host": "127.0.0.1",
    "log_level": "error",
}


class EngineError(Exception):
    """Has all that the engine printed."""


def run(model, work, prepare=None, **arguments):
    """Return `work(engine)` and the spy's log. `prepare()` runs first, and the engine's processes keep its changes."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        settings = {**DEFAULTS, "model_path": str(model), **arguments}
        child = multiprocessing.get_context("fork").Process(target=_serve, args=(folder, work, prepare, settings))
        child.start()
        try:
            child.join(300)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)  # the child's own group
            child.join()
        if not (folder / "result").exists():
            raise EngineError((folder / "output").read_text()[-8000:])
        return pickle.loads((folder / "result").read_bytes()), read_calls(folder / "calls")


def _serve(folder, work, prepare, settings):
    os.setsid()
    with open(folder / "output", "a", buffering=1) as output:
        for stream, name in ((1, "stdout"), (2, "stderr")):
            os.dup2(output.fileno(), stream)
            setattr(sys, name, output)
        os.environ.update(SPY_LOG=str(folder / "calls"), HF_HUB_OFFLINE="1")
        huggingface_hub.constants.HF_HUB_OFFLINE = True
        multiprocessing.set_start_method("fork", force=True)
        multiprocessing.set_start_method = lambda *_, **__: None
        # PyTorch rebuilds its thread pool on first use after a fork, and the threads that load weights would race to.
        os.register_at_fork(after_in_child=lambda: torch.set_num_threads(1))
        try:
            if prepare:
                prepare()
            (folder / "result").write_bytes(pickle.dumps(work(Engine(**settings))))
        except Exception:
            traceback.print_exc()
        os._exit(0)


def read_calls(path):
    """The calls that served requests. Each must be of a kind that the warm-up, which reads no key, has made too."""
    calls = [SimpleNamespace(**json.loads(line)) for line in path.read_text().splitlines()] if path.exists() else []
    warmed = {_kind(call) for call in calls if not any(call.lengths)}
    served = [call for call in calls if any(call.lengths)]
    assert {_kind(call) for call in served} <= warmed
    return served


def _kind(call):
    return call.process, call.heads, call.dtype, call.width, call.mask, call.batch_invariant, *call.features


def generate(*batches, tokens=12, logprobs=True):
    """Work that sends batches of prompts in turn, and returns each prompt's greedy tokens and their logprobs."""

    def work(engine):
        sampling = {"temperature": 0, "max_new_tokens": tokens, "ignore_eos": True}
        return [
            SimpleNamespace(
                prompt=prompt,
                tokens=answer["output_ids"],
                logprobs=[entry[0] for entry in answer["meta_info"].get("output_token_logprobs", [])],
                info=answer["meta_info"],
            )
            for prompts in batches
            for prompt, answer in zip(
                prompts,
                engine.generate(input_ids=prompts, sampling_params=sampling, return_logprob=logprobs),
                strict=True,
            )
        ]

    return work
