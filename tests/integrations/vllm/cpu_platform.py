"""Lets vLLM's CUDA wheel run on a CPU, with the back end that is asked for.

The model runner is the GPU's own, whose kernels go through Triton's interpreter.
"""

from unittest import mock

import torch
from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import JITFunction
from vllm.platforms.cpu import CpuPlatform
from vllm.v1.attention.backends.mla.prefill.registry import MLAPrefillBackendEnum

# vLLM asks some kernels for this, which only the compiled ones have.
InterpretedFunction.constexprs = property(lambda kernel: JITFunction(kernel.fn).constexprs)


class Platform(CpuPlatform):
    @classmethod
    def import_kernels(cls):
        """The wheel has no extension for the CPU, of which the worker needs only this function."""
        torch.ops._C.init_cpu_memory_env = lambda nodes: None

    @classmethod
    def get_device_communicator_cls(cls):
        """Plain `torch.distributed`, where the CPU's own would need that extension."""
        return "vllm.distributed.device_communicators.base_device_communicator.DeviceCommunicatorBase"

    @classmethod
    def get_attn_backend_cls(cls, selected_backend, attn_selector_config, num_heads=None):
        """As on a GPU, the back end says whether it serves the layer."""
        backend = selected_backend.get_class()
        if reasons := backend.validate_configuration(device_capability=None, **attn_selector_config._asdict()):
            raise ValueError(f"{selected_backend} is not valid for this configuration: {reasons}")
        return ".".join(backend.full_cls_name())

    @classmethod
    def get_mla_prefill_backend_cls(cls, mla_selector_config):
        """The CPU's own, though it does not list fp32. Headlong puts another in its place."""
        return MLAPrefillBackendEnum.CPU.get_class()

    @classmethod
    def check_and_update_config(cls, vllm_config):
        """The CPU's own MLA has neither chunked prefill nor prefix caching, so vLLM would turn them off."""
        with mock.patch.object(type(vllm_config.model_config), "use_mla", False):
            super().check_and_update_config(vllm_config)
