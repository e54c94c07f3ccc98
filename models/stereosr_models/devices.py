"""The devices of this machine, and the code that runs on each."""

import torch

from stereosr_kernels import describe_backend

PRECISIONS = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def default_device() -> torch.device:
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


def choose_device(name: str) -> torch.device:
    if name == "auto":
        return default_device()
    present = [str(device) for device in _present()]
    if name not in present and f"{name}:0" not in present:
        raise ValueError(f"this machine has no device {name!r}; choose from auto, {', '.join(present)}")
    return torch.device(name)


def choose_precision(name: str, device: torch.device) -> torch.dtype:
    if name == "auto":
        if device.type != "cuda":
            return torch.float32
        return torch.bfloat16 if torch.cuda.get_device_capability(device) >= (8, 0) else torch.float16
    if name not in PRECISIONS:
        raise ValueError(f"precision must be auto or one of {', '.join(PRECISIONS)}, not {name!r}")
    return PRECISIONS[name]


def _present() -> list[torch.device]:
    accelerator = default_device().type
    count = 0 if accelerator == "cpu" else torch.accelerator.device_count()
    return [torch.device("cpu"), *(torch.device(accelerator, index) for index in range(count))]


def back_ends() -> dict[str, str]:
    """For each device, the back end that float32 work runs on, with the reason."""
    descriptions = {str(device): describe_backend(device) for device in _present()}
    if default_device().type != "cuda":
        reason = "torch finds no NVIDIA GPU with a working driver" if torch.version.cuda else "this torch has no CUDA"
        descriptions["cuda"] = f"not used, because {reason}"
    return descriptions
