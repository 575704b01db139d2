"""The `generate` suite: greedy decoding with a model of random weights, beside the time that reading them takes."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import cache, partial
from itertools import islice
from time import perf_counter
from typing import Any, NamedTuple

import torch
from torch import Tensor

import headlong
from headlong._bench.candidates import OURS, Backend, Unavailable, explain_on, find, import_any
from headlong._bench.floor import bind_weight_floor
from headlong._bench.problems import size_name
from headlong._bench.reference import WrongOutput
from headlong._bench.results import FLOOR, Result, Results, Settings, Table
from headlong._bench.timing import Burst, burst_of, synchronize, time_candidates
from headlong._engine import Batch, Decoder, Request, Sampler, generate

TRANSFORMERS = "transformers"

CHECKED_STEPS = 6  # the prompt's, those in which `torch.compile` warms up and captures, and some replays
BURST_STEPS = 16
COMPILE_MODES = {"cuda": "reduce-overhead"}  # on a CPU, compiling would need a C++ compiler

# How far a chosen token's logit may be below the best, in standard deviations of the logits. Rounding in 16 bits
# reorders the best few; a token chosen blindly from Qwen3's vocabulary is over four below.
SHORTFALL_LIMITS = {torch.bfloat16: 1.0, torch.float16: 1.0, torch.float32: 1e-3}


class Model(NamedTuple):
    name: str
    config: dict[str, Any]  # for transformers' `Qwen3Config`
    context: int
    batches: tuple[int, ...]


GPU_MODEL = Model(
    "qwen3-8b",
    {
        "num_hidden_layers": 36, "hidden_size": 4096, "intermediate_size": 12288, "vocab_size": 151936,
        "num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128,
    },
    context=1024,
    batches=(1, 32),
)  # fmt: skip
CPU_MODEL = Model(
    "qwen3-tiny",
    {
        "num_hidden_layers": 2, "hidden_size": 128, "intermediate_size": 256, "vocab_size": 512,
        "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32, "initializer_range": 0.1,
    },
    context=32,
    batches=(1, 4),
)  # fmt: skip


class Loop(NamedTuple):
    steps: Iterator[Tensor | list[int]]  # each sequence's next token, which a GPU may not have found yet
    context: Callable[[], AbstractContextManager[Any]]  # `steps` advances inside it
    note: str | None = None


def tables(settings: Settings) -> list[Table]:
    model = GPU_MODEL if settings.on_gpu else CPU_MODEL
    rows = {
        f"generate-{size_name((model.context,) * batch)}-{model.name}": partial(_measure, model, batch, settings)
        for batch in model.batches
    }
    candidates = (FLOOR, *settings.backends, TRANSFORMERS)
    return [Table("generate", "Greedy decoding with random weights", "tokens/s", rows, candidates)]


def _measure(model: Model, batch: int, settings: Settings, names: Sequence[str]) -> Results:
    device = settings.device
    generator = torch.Generator().manual_seed(0)
    prompts = torch.randint(model.config["vocab_size"], (batch, model.context), generator=generator).to(device)
    steps = CHECKED_STEPS + settings.rounds * (BURST_STEPS + 1)
    build = cache(partial(build_decoder, model, settings))

    def prepare(name: str) -> tuple[Result, Burst]:
        try:
            if name == FLOOR:
                return Result("ok"), burst_of(bind_weight_floor(weight_bytes(build().network), device), device, rest=0)
            loop = find(LOOPS, name)(build(), prompts, steps)
            error = check(loop, build().network, prompts)
        except torch.OutOfMemoryError as cause:
            raise Unavailable("the GPU has too little free memory") from cause
        return Result("ok", error=error, note=loop.note), partial(_burst, loop, device)

    # Compiling frees cuBLAS's workspaces, which a graph captured earlier would go on using.
    order = sorted(names, key=lambda name: name != TRANSFORMERS)
    results = time_candidates(order, prepare, device, settings.rounds, lambda seconds: batch / seconds)
    return {name: results[name] for name in names}


def build_decoder(model: Model, settings: Settings) -> Decoder:
    config = import_any((TRANSFORMERS,)).Qwen3Config(**model.config)
    torch.manual_seed(0)
    return Decoder.random(config, settings.device, settings.dtype)


def weight_bytes(network: Any) -> int:
    """Return all that a step reads whole, which is all but the embeddings."""
    embeddings = network.get_input_embeddings().weight
    return sum(weight.nbytes for weight in network.parameters() if weight is not embeddings)


def _headlong(backend: Backend, decoder: Decoder, prompts: Tensor, steps: int) -> Loop:
    """Return the loop of `headlong generate`, which brings each token to the host."""
    rows = len(prompts)
    x = prompts.new_empty(rows, 1, 1, decoder.network.config.head_dim, dtype=decoder.dtype)
    explain_on(backend, partial(headlong.paged_attention, x, x, x, prompts[:, 0]))  # is it available here?
    context = partial(headlong.use_backend, backend)
    with context():
        batch = Batch(decoder, Sampler(), rows=rows, max_length=prompts.shape[1] + steps + 1)
    tokens = generate(batch, [Request(prompt, steps + 1) for prompt in prompts.tolist()])

    def step() -> list[int]:
        found = list(islice(tokens, rows))
        if any(token.last for token in found):
            raise WrongOutput("its logits are not finite")
        return [token.value for token in found]

    return Loop((step() for _ in range(steps)), context)


def _transformers(decoder: Decoder, prompts: Tensor, steps: int) -> Loop:
    """Return transformers' loop, with its own attention. Unlike its `generate`, it never waits for the GPU."""
    network = decoder.network
    static = import_any((TRANSFORMERS,)).StaticCache(config=network.config, max_cache_len=prompts.shape[1] + steps)
    mode = COMPILE_MODES.get(prompts.device.type)
    forward = torch.compile(network, mode=mode, fullgraph=True, dynamic=False) if mode else network

    def loop() -> Iterator[Tensor]:
        tokens = prompts
        for run in (network, *(forward,) * (steps - 1)):
            torch.compiler.cudagraph_mark_step_begin()
            # The cache goes by position, since its keyword differs between releases.
            tokens = run(tokens, None, None, static, use_cache=True, logits_to_keep=1).logits.argmax(-1)
            yield tokens[:, 0]

    return Loop(loop(), torch.no_grad, "a static cache, " + (f"compiled in {mode} mode" if mode else "not compiled"))


LOOPS: dict[str, Callable[[Decoder, Tensor, int], Loop]] = {
    **{backend: partial(_headlong, backend) for backend in OURS},
    TRANSFORMERS: _transformers,
}


def check(loop: Loop, network: Any, prompts: Tensor) -> float:
    """Return the worst shortfall of the first tokens, by the logits of transformers' eager model on the same text."""
    with loop.context():
        chosen = [torch.as_tensor(step, device=prompts.device) for step in islice(loop.steps, CHECKED_STEPS)]
    shortfalls = []
    for prompt, answer in zip(prompts, torch.stack(chosen, 1), strict=True):
        text = torch.cat([prompt, answer[:-1]])[None]
        with torch.no_grad():
            logits = network(text, use_cache=False, logits_to_keep=CHECKED_STEPS).logits[0].float()
        shortfalls.append((logits.amax(1) - logits.gather(1, answer[:, None])[:, 0]) / logits.std(1))
    worst, limit = float(torch.cat(shortfalls).max()), SHORTFALL_LIMITS[network.dtype]
    if not worst <= limit:
        raise WrongOutput(f"a token's logit is {worst:.2g} standard deviations below the best; the limit is {limit:g}")
    return worst


def _burst(loop: Loop, device: torch.device) -> float:
    with loop.context():
        next(loop.steps)
        synchronize(device)
        start = perf_counter()
        for _ in range(BURST_STEPS):
            next(loop.steps)
        synchronize(device)
    return (perf_counter() - start) / BURST_STEPS
