"""The public functions: check the arguments, describe the call, hand it to a back end."""

import importlib

from headlong._backends.selection import OPERATIONS

# Not left to the first call, since a fork during another thread's import leaves that module locked in the child.
for _name in OPERATIONS:
    importlib.import_module(f"headlong._backends.torch.{_name}")
