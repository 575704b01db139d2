"""The `models` suite: the attention of real models, in training and in serving, beside every peer."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from headlong._bench import backward, decode, forward, patterns, sparse, sweep
from headlong._bench.candidates import ALL_OURS, AUTOMATIC, DETERMINISTIC
from headlong._bench.paged_candidates import PAGED_CANDIDATES, headlong_cascade
from headlong._bench.problems import PagedProblem, Problem, SparseProblem
from headlong._bench.results import FLOOR, Results, Settings, Table
from headlong._bench.timing import REST_SECONDS, Prepare, capturable_stream, microseconds, time_against_base
from headlong._bench.vllm_candidates import FLASH_MLA, VLLM_FA3

K, E4M3 = 1024, torch.float8_e4m3fn

_FEW_QUERIES = 16  # these draw too little power to need a rest between bursts
_PASSES = {"forward": forward, "backward": backward}
_SOFTCAP = 5.0  # so low that the check would notice if it were left out
_CASCADE: decode.Binders = {backend: partial(headlong_cascade, backend) for backend in ALL_OURS}


class Shapes(NamedTuple):
    """Each table's problems, by label."""

    train: Mapping[str, Problem]
    serve: Mapping[str, PagedProblem]
    latent: Mapping[str, PagedProblem | SparseProblem]
    sparse: Mapping[str, SparseProblem]  # for training
    wide: Mapping[str, Problem]
    cascade: Mapping[str, PagedProblem]
    fp8_prefill: Mapping[str, PagedProblem]
    tree: Mapping[str, PagedProblem]
    dynamic: Mapping[str, PagedProblem]
    masks: Mapping[str, Problem]
    causal: Problem  # which is given in other ways too


def _full(batch: int, length: int, *heads: Any, **options: Any) -> Problem:
    return Problem((length,) * batch, *heads, **{"causal": False, **options})


def _cached(dtype: torch.dtype, batch: int, new: int, keys: int, *heads: Any, **options: Any) -> PagedProblem:
    return PagedProblem((keys,) * batch, (new,) * batch, *heads, **{"cache_dtype": dtype, "page_size": 64, **options})


def _mixed(decodes: PagedProblem, new: int, keys: int) -> PagedProblem:
    return decodes._replace(lengths=(*decodes.lengths, keys), query_lengths=(*decodes.query_lengths, new))


_causal = partial(_full, causal=True)


def _gpu_shapes(dtype: torch.dtype) -> Shapes:
    cached, llama = partial(_cached, dtype), (32, 8, 128)
    train = {
        "llama2-7b": _causal(4, 4 * K, 32, 32, 128),
        "llama3-70b-tp8": _causal(1, 8 * K, 8, 1, 128),
        "deepseek-v3": _causal(1, 8 * K, 32, 32, 192, value_dim=128),
        "gpt-oss-local": _causal(2, 8 * K, 64, 8, 64, window=128),
        "gemma2": _causal(4, 4 * K, 16, 8, 256, softcap=50.0),
        "gemma4-global": _causal(1, 8 * K, 32, 4, 512),
        "flux": _full(1, 4608, 24, 24, 128),
        "flux-padded": _full(2, 4608, 24, 24, 128, padding=range(256, 512)),
        "wan": _full(1, 32760, 12, 12, 128),
        "wan-cross": _full(1, 32760, 12, 12, 128, keys=512),
        "vit-b": _full(256, 197, 12, 12, 64),
        "siglip": _full(64, 729, 16, 16, 72),
        "bert": _full(64, 512, 12, 12, 64, dropout_p=0.1),
        "t5": _full(32, 512, 12, 12, 64, bias=True),
        "swin": _full(4 * K, 64, 4, 4, 32, bias=True),
        "video-time-axis": _full(8 * K, 16, 8, 8, 64),
        "short-prompt": _causal(1, 512, *llama),
        "single-precision": _full(8, K, 12, 12, 64, dtype=torch.float32),
    }
    serve = {
        "decode-llama3-8b": cached(16, 1, 4 * K, *llama, page_size=16),
        "decode-llama3-8b-fp8": cached(128, 1, K, *llama, page_size=16, cache_dtype=E4M3),
        "decode-llama3-70b-tp8": cached(64, 1, 8 * K, 8, 1, 128, page_size=16),
        "decode-gpt-oss": cached(64, 1, 4 * K, 64, 8, 64),
        "decode-gpt-oss-window128": cached(256, 1, 4 * K, 64, 8, 64, window=128),
        "decode-qwen3-next": cached(64, 1, 8 * K, 16, 2, 256),
        "decode-gemma4-global": cached(16, 1, 8 * K, 32, 4, 512),
        "4-drafts": cached(32, 4, 8 * K, 64, 4, 128),
        "16-drafts": cached(4, 16, 32 * K, *llama),
        "32-new": cached(1, 32, 64 * K, *llama),
        "256-new": cached(1, 256, 64 * K, 8, 1, 128),
        "2k-new": cached(1, 2 * K, 32 * K, *llama),
        "2k-new-page1": cached(1, 2 * K, 32 * K, *llama, page_size=1),
        "2k-new-fp8": cached(1, 2 * K, 32 * K, *llama, cache_dtype=E4M3),
        "8k-shared": cached(128, 1, 8 * K + 256, *llama, shared=8 * K),
        "mixed-64x1k-and-64-new-on-32k": _mixed(cached(64, 1, K, *llama), 64, 32 * K),
        "mixed-64x4k-and-64-new-on-32k": _mixed(cached(64, 1, 4 * K, *llama), 64, 32 * K),
    }

    def among(*names: str) -> dict[str, PagedProblem]:
        return {name: serve[name] for name in names}

    prefills = {
        "sparse-prefill": SparseProblem(2 * K, 128, 2 * K, 32 * K),
        "sparse-prefill-tp8": SparseProblem(2 * K, 16, 2 * K, 32 * K),
    }
    latent: dict[str, PagedProblem | SparseProblem] = {
        "decode-tp8": cached(64, 1, 4 * K, 16, 1, 576, latent=True),
        "decode": cached(64, 1, 4 * K, 128, 1, 576, latent=True),
        "2-drafts": cached(64, 2, 4 * K, 128, 1, 576, latent=True),
        **prefills,
        "sparse-decode": SparseProblem(256, 128, 2 * K, K * K, fp8=True),
        "sparse-decode-tp8": SparseProblem(64, 16, 2 * K, K * K, fp8=True),
    }
    top_k = {label.removeprefix("sparse-"): problem for label, problem in prefills.items()}
    wide = {"gemma4-global": train["gemma4-global"]}
    trees = among("4-drafts", "16-drafts") | {"64-drafts": cached(8, 64, 4 * K, *llama)}
    dynamic = among("decode-llama3-8b", "decode-llama3-70b-tp8", "16-drafts", "32-new", "2k-new")
    masks = {
        "prefix-lm": _full(1, 8 * K, *llama, pattern=patterns.prefix_lm(2 * K)),
        "shared-prompt": _full(1, 8 * K, *llama, pattern=patterns.shared_prompt(2 * K, 512)),
        "block-diffusion": _full(1, 8 * K, *llama, pattern=patterns.block_diffusion(4 * K, 32)),
        "neighbourhood": _full(1, 8 * K, 16, 16, 128, pattern=patterns.neighbourhood(64, 8)),
    }
    causal = _causal(1, 8 * K, *llama)
    return Shapes(train, serve, latent, top_k, wide, among("8k-shared"), among("2k-new"), trees, dynamic, masks, causal)


def _cpu_shapes(dtype: torch.dtype) -> Shapes:
    cached, heads = partial(_cached, dtype, page_size=16), (4, 2, 32)
    train = {"decoder": _causal(2, 64, *heads, value_dim=16), "cross": _full(2, 64, *heads, keys=48, bias=True)}
    drafts = {"7-drafts": cached(2, 7, 64, *heads)}
    serve = drafts | {"mixed": _mixed(cached(2, 1, 64, *heads), 16, 128)}
    top_k, wide = {"prefill": SparseProblem(8, 4, 16, 64)}, {"decoder": _causal(1, 32, 2, 1, 512)}
    latent: dict[str, PagedProblem | SparseProblem] = {
        "decode": cached(2, 1, 64, 4, 1, 576, latent=True),
        "sparse-decode": SparseProblem(2, 4, 16, 64, fp8=True),
    }
    cascade = {"64-shared": cached(4, 1, 80, *heads, shared=64)}
    masks = {
        "block-diffusion": _full(1, 192, *heads, pattern=patterns.block_diffusion(96, 8)),
        "neighbourhood": _full(1, 192, *heads, pattern=patterns.neighbourhood(16, 2)),
    }
    return Shapes(train, serve, latent, top_k, wide, cascade, drafts, drafts, drafts, masks, _causal(1, 192, *heads))


def tables(settings: Settings) -> list[Table]:
    shapes = (_gpu_shapes if settings.on_gpu else _cpu_shapes)(settings.dtype)

    def table(
        name: str, title: str, problems: Mapping[str, Any], measure: Callable[..., Results], *peers: str
    ) -> Table:
        rows = {f"{name}-{label}-{problem.name}": partial(measure, problem) for label, problem in problems.items()}
        return Table(name, title, "µs", rows, (AUTOMATIC, *peers), speedups=True)

    def train(measure: Callable[..., Results], problem: Problem | SparseProblem, names: Sequence[str]) -> Results:
        return measure(problem, settings, microseconds, names)

    def serve(problem: PagedProblem, names: Sequence[str]) -> Results:
        return decode.measure(problem, problem.draw(settings.device, settings.dtype), settings, names, _rest(problem))

    def mla(problem: PagedProblem | SparseProblem, names: Sequence[str]) -> Results:
        return serve(problem, names) if isinstance(problem, PagedProblem) else train(sparse.measure, problem, names)

    def throughput(
        name: str, title: str, problems: Mapping[str, Any], measure: Callable[..., Results], factor: float, *peers: str
    ) -> Table:
        unit, unit_size = settings.throughput_unit

        def rated(problem: Problem | SparseProblem, names: Sequence[str]) -> Results:
            work = factor * problem.operations() / unit_size
            return measure(problem, settings, lambda seconds: work / seconds, names)

        return table(name, title, problems, rated, *peers)._replace(unit=unit, speedups=False)

    def against(changes: Mapping[str, Any], binders: decode.Binders = PAGED_CANDIDATES) -> Callable[..., Results]:
        def measure(problem: PagedProblem, names: Sequence[str]) -> Results:
            base, rest = problem._replace(**changes), _rest(problem)
            return decode.compare(base, PAGED_CANDIDATES, rest, microseconds, problem, settings, names, binders)

        return measure

    def passes(name: str, title: str, problems: Mapping[str, Problem], *peers: str) -> Iterator[Table]:
        for word, suite in _PASSES.items():
            yield table(f"{name}-{word}", f"{title}, {word}", problems, partial(train, suite.measure), *peers)

    def passes_against(
        name: str, title: str, problems: Mapping[str, Problem], base: Callable[[Problem], Problem]
    ) -> Iterator[Table]:
        def measure(preparer: Callable[..., Prepare], problem: Problem, names: Sequence[str]) -> Results:
            with capturable_stream(settings.device):
                sides = preparer(problem, settings), preparer(base(problem), settings)
                return time_against_base(names, *sides, settings.device, settings.rounds, microseconds)

        for word, suite in _PASSES.items():
            yield table(f"{name}-{word}", f"{title}, {word}", problems, partial(measure, suite.preparer))

    def changed(problems: Mapping[str, PagedProblem], **changes: Any) -> dict[str, PagedProblem]:
        return {label: problem._replace(**changes) for label, problem in problems.items()}

    def on_gpu(*peers: str) -> tuple[str, ...]:
        return peers if settings.on_gpu else ()

    both = on_gpu("cudnn", "fa2", "efficient", "fa3", "fa4", "flex") or ("sdpa",)
    fp8, trees = changed(shapes.fp8_prefill, cache_dtype=E4M3), changed(shapes.tree, tree=True)
    dynamic = changed(shapes.dynamic, cache_dtype=E4M3, scales="dynamic")
    flex = on_gpu("flex", "flex-fa4") or ("sdpa",)
    ranges = {
        label: each._replace(form="ranges")
        for label, each in shapes.masks.items()
        if each.pattern and each.pattern.ranges
    }
    masked = shapes.causal._replace(causal=False, pattern=patterns.CAUSAL)
    spelled_out = {
        "causal-as-ranges": masked._replace(form="ranges"),
        "causal-as-blocks": masked,
        "softcap": shapes.causal._replace(softcap=_SOFTCAP, as_score_mod=True),
        "alibi": shapes.causal._replace(alibi=True, as_score_mod=True),
    }
    dense = {"causal": masked._replace(form="dense")}
    more, repeatable = backward.OPERATIONS_FACTOR, on_gpu(f"cuda{DETERMINISTIC}")
    any_width = on_gpu("cudnn", "efficient") or ("sdpa",)
    return [
        table("train-forward", "Forward", shapes.train, partial(train, forward.measure), *both, *on_gpu(VLLM_FA3)),
        table("train-backward", "Backward", shapes.train, partial(train, backward.measure), *both),
        *passes("mask-blocks", "A BlockMask", shapes.masks, *flex),
        *passes("mask-ranges", "Key ranges", ranges, *flex),
        *passes_against("builtin", "A mask or a score_mod against the built-in option", spelled_out, _with_builtins),
        *passes_against("mask-dense", "A dense causal mask against no mask", dense, _without_mask),
        table("serve", "Serving", shapes.serve, serve, FLOOR, *on_gpu(VLLM_FA3, "flashinfer", "xqa")),
        table("mla", "Serving with MLA", shapes.latent, mla, FLOOR, *on_gpu(VLLM_FA3, FLASH_MLA)),
        throughput(
            "sparse-backward", "Sparse MLA, backward", shapes.sparse, sparse.measure_backward, more, *repeatable
        ),
        throughput("wide-forward", "Head dim 512, forward", shapes.wide, forward.measure, 1, *any_width),
        throughput("wide-backward", "Head dim 512, backward", shapes.wide, backward.measure, more, *any_width),
        table(
            "cascade",
            "A shared prefix in two calls and a merge, against one call",
            shapes.cascade,
            against({}, _CASCADE),
        ),
        table(
            "fp8-cache", "Prefill over FP8 pages, against 16-bit ones", fp8, against({"cache_dtype": settings.dtype})
        ),
        table("tree", "A tree of drafts, against as many causal ones", trees, against({"tree": False})),
        table("dynamic", "Dynamic FP8 scales, against static ones", dynamic, against({"scales": "static"})),
        sweep.table(settings),
    ]


def _with_builtins(problem: Problem) -> Problem:
    """Return the same attention, with no causal pattern and no `score_mod`."""
    return problem._replace(causal=True, pattern=None, as_score_mod=False)


def _without_mask(problem: Problem) -> Problem:
    return problem._replace(pattern=None)


def _rest(problem: PagedProblem) -> float:
    return REST_SECONDS if max(problem.query_lengths) > _FEW_QUERIES else 0
