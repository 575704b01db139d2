"""CUDA graphs for the CPU, under SGLang's own runner of decode graphs.

Like a real graph, one of these holds operators and the memory of their tensors, and no Python. So it goes wrong if an
input moves or a number from the host changes, and it refuses to capture an operator that would wait for the device.
"""

from contextlib import nullcontext
from types import SimpleNamespace

import torch
from sglang.srt.model_executor.forward_mode import ForwardMode
from sglang.srt.model_executor.model_runner import ModelRunner
from sglang.srt.model_executor.runner import decode_cuda_graph_runner as runners
from sglang.srt.model_executor.runner_backend.base_graph_backend import BaseGraphBackend
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_WAITS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class Graph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.nodes = []

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        by_integers = operator is torch.ops.aten.index.Tensor and all(
            index is None or index.dtype != torch.bool for index in arguments[1]
        )
        assert by_integers or not _WAITS & set(operator.tags), f"{operator} waits for the device"
        result = operator(*arguments, **(keywords or {}))
        self.nodes.append((operator, arguments, keywords or {}, result))
        return result

    def replay(self):
        for operator, arguments, keywords, result in self.nodes:
            for old, new in zip(tree_leaves(result), tree_leaves(operator(*arguments, **keywords)), strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)


class Graphs(BaseGraphBackend):
    supports_shared_read_events = False

    def __init__(self, runner):
        self.graphs = {}

    def capture_session(self, stream):
        return nullcontext()

    def replay_session(self):
        return torch.inference_mode()

    def capture_one(self, key, forward, capture_inputs=None, post_warmup_hook=None):
        forward()
        with Graph() as graph:
            self.graphs[key] = graph, forward()

    def can_run(self, batch, key):
        return key in self.graphs

    def replay(self, key, batch, **keywords):
        graph, output = self.graphs[key]
        graph.replay()
        return output

    def cleanup(self):
        self.graphs.clear()


def install():
    """Pass this to `engine.run` as `prepare`."""
    runners.resolve_decode_backend = Graphs
    runners.get_or_create_global_graph_capture_stream = lambda: None
    runners.graph_capture = lambda stream: nullcontext(SimpleNamespace(stream=None))
    ForwardMode.is_cpu_graph = ForwardMode.is_cuda_graph
    initialise = ModelRunner.init_cuda_graphs

    def capture(runner, *arguments, **keywords):
        initialise(runner, *arguments, **keywords)
        if not runner.is_draft_worker:
            runner.decode_cuda_graph_runner = runners.DecodeCudaGraphRunner(runner)

    ModelRunner.init_cuda_graphs = capture
