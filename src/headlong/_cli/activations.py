"""Real q, k and v for `headlong bench fp8-model`: from a file, or from a model that reads Python's manual."""

import stat
from collections import defaultdict
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from headlong._bench.candidates import Unavailable
from headlong._bench.problems import Inputs
from headlong._bench.results import Activations
from headlong._cli.common import CommandError, default_device, first_line, require

GPU_LENGTHS, CPU_LENGTHS = (2048, 8192), (256,)
MAX_GIB = 32  # of a file, and of its tensors, which may be views that repeat their data


def from_file(path: Path) -> Activations:
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode) or status.st_size > MAX_GIB * 2**30:
            raise CommandError(f"cannot read {str(path)!r}: it must be an ordinary file of at most {MAX_GIB} GiB")
        saved = torch.load(path, map_location="cpu", weights_only=True)
    except CommandError:
        raise
    except OSError as error:
        raise CommandError(f"cannot read {str(path)!r}: {error.strerror}") from error
    except Exception as error:  # a damaged file can raise nearly anything
        no_memory = isinstance(error, MemoryError) or "allocate memory" in str(error)
        reason = "out of memory" if no_memory else "it is not plain tensors from torch.save"
        raise CommandError(f"cannot read {str(path)!r}: {reason}") from error
    if not isinstance(saved, dict) or not saved:
        raise CommandError(f"cannot use {str(path)!r}: it must hold a dict from layers' names to (q, k, v)")
    found = (x for tensors in saved.values() if isinstance(tensors, tuple | list) for x in tensors)
    if sum(x.numel() * x.element_size() for x in found if isinstance(x, Tensor)) > MAX_GIB * 2**30:
        raise CommandError(f"cannot use {str(path)!r}: its tensors are larger than the limit of {MAX_GIB} GiB")
    by_length = defaultdict(list)
    for name, tensors in saved.items():
        try:
            layer = _checked(name, tensors)
        except (ValueError, RuntimeError) as error:  # the latter for a sparse tensor, or a lack of memory
            raise CommandError(f"cannot use {str(path)!r}: {first_line(error)}") from error
        by_length[layer.q.shape[1]].append(layer)
    return {length: partial(list, by_length[length]) for length in sorted(by_length)}


def from_model(name: str) -> Activations:
    """Nothing is loaded until a row needs it, and a model that fails costs only those rows."""
    lengths = GPU_LENGTHS if default_device()[0].type == "cuda" else CPU_LENGTHS

    @cache
    def capture_all() -> dict[int, list[Inputs] | str]:
        """Return, by length, the layers or the reason that there are none."""
        found: dict[int, list[Inputs] | str] = {}
        try:
            model = _load(name)
            for length in lengths:
                found[length] = _capture(model, length)
        except (CommandError, ValueError, torch.OutOfMemoryError) as error:
            return dict.fromkeys(lengths, first_line(error)) | found
        return found

    def layers(length: int) -> list[Inputs]:
        if isinstance(found := capture_all()[length], str):
            raise Unavailable(found)
        return found

    return {length: partial(layers, length) for length in lengths}


def _load(name: str) -> Any:
    require("a model", "transformers", extra="generate")
    from headlong._cli import models

    return models.load(name)


@torch.no_grad()
def _capture(model: Any, length: int) -> list[Inputs]:
    from pydoc_data.topics import topics

    from headlong._cli.models import intercepted

    layers = list[Inputs]()

    def record(attend: Any, module: Any, q: Tensor, k: Tensor, v: Tensor, *arguments: Any, **keywords: Any) -> Any:
        # The suite's softmax has the default scale, so any other goes into q.
        factor = (keywords.get("scaling") or q.shape[-1] ** -0.5) * q.shape[-1] ** 0.5
        layers.append(_checked(len(layers), [x.transpose(1, 2) for x in (q * factor, k, v)]))
        return attend(module, q, k, v, *arguments, **keywords)

    if (context := model.context() or length) < length:
        raise ValueError(f"the context of {model.name!r} is only {context} tokens")
    text = "\n".join(topics[name] for name in sorted(topics))
    tokens = model.tokenizer(text, return_tensors="pt", truncation=True, max_length=length).input_ids
    with intercepted(record):
        model.network.base_model(tokens.to(model.network.device), use_cache=False)
    if not layers:
        raise model.irreplaceable()
    return layers


def _checked(name: object, tensors: Any) -> Inputs:
    three = isinstance(tensors, tuple | list) and len(tensors) == 3
    if not (three and all(isinstance(x, Tensor) and x.is_floating_point() for x in tensors)):
        raise ValueError(f"layer {name!r} is not three floating-point tensors, (q, k, v)")
    device, dtype = default_device()
    q, k, v = (x.detach().to(device, dtype).contiguous() for x in tensors)
    fits = q.dim() == 4 and k.shape == v.shape and q.numel() and k.numel() and k.dim() == 4 and len(k) == 1
    if not fits or q.shape[2] % k.shape[2] or q[:, :, :1].shape != k[:, :, :1].shape:
        raise ValueError(
            f"layer {name!r} has shapes {', '.join(str(list(x.shape)) for x in tensors)}; "
            "q must be [1, S, H, D], and k and v [1, S, Hkv, D], where Hkv divides H"
        )
    if not all(x.isfinite().all() for x in (q, k, v)):
        raise ValueError(f"layer {name!r} holds NaN or infinity")
    return Inputs(q, k, v, None)
