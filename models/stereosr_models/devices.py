"""The devices of this machine, and the code that runs on each."""

import torch

from stereosr_kernels.runtime import backends, cuda


def default_device() -> torch.device:
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


def back_ends() -> dict[str, str]:
    """For each device, the back end that float32 work runs on, with the reason."""
    found = [torch.device("cpu")]
    if (accelerator := default_device().type) != "cpu":
        found += [torch.device(accelerator, index) for index in range(torch.accelerator.device_count())]
    descriptions = {str(device): _describe(device) for device in found}
    if accelerator != "cuda":
        reason = "torch finds no NVIDIA GPU with a working driver" if torch.version.cuda else "this torch has no CUDA"
        descriptions["cuda"] = f"not used, because {reason}"
    return descriptions


def _describe(device: torch.device) -> str:
    if reason := backends.reason_for_reference(device, torch.float32):
        return f"plain PyTorch, because {reason}"
    if device.type == "cpu":
        return (
            f"native {backends.instruction_set()} kernels (this processor runs "
            f"{', '.join(backends.instruction_sets())}; fastest first), threads: {torch.get_num_threads()}"
        )
    name = torch.cuda.get_device_name(device)
    if cuda.is_built():
        return f"Triton and CUDA kernels on {name}"
    return f"Triton kernels on {name}; the CUDA stencils were not built, because the install found no nvcc"
