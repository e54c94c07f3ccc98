from torch.utils._python_dispatch import TorchDispatchMode


class Calls(TorchDispatchMode):
    """Notes the (operator, arguments) of each call to our kernels."""

    def __init__(self):
        super().__init__()
        self.ours = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "stereosr":
            self.ours.append((op, args))
        return op(*args, **(kwargs or {}))
