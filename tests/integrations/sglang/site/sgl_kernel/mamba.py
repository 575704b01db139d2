"""SGLang looks these up as it imports its linear attention, even for a model that has only convolutions."""

import torch

from sgl_kernel import __getattr__

for name in ("fused_gdn_gating_cpu", "fused_sigmoid_gating_delta_rule_update_cpu"):
    setattr(torch.ops.sgl_kernel, name, __getattr__(name))
