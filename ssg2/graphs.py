"""CUDA graphs. A network makes thousands of launches, which take the host longer than the GPU."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from .models.networks import Network


class _Recording:
    def __init__(self, function: Callable[..., Tensor], inputs: Sequence[Tensor]) -> None:
        self.graph, self.inputs = torch.cuda.CUDAGraph(), [x.clone() for x in inputs]
        # As in TorchInductor: a cuBLAS workspace that two graphs shared would go with the first.
        torch._C._cuda_clearCublasWorkspaces()
        with (
            torch.cuda.device(inputs[0].device),
            # The data loader's thread may pin memory meanwhile.
            torch.cuda.graph(self.graph, None, torch.cuda.Stream(), "thread_local"),
        ):
            self.result = function(*self.inputs)
        torch._C._cuda_clearCublasWorkspaces()

    def __call__(self, *inputs: Tensor) -> Tensor:
        torch._foreach_copy_(self.inputs, inputs)
        self.graph.replay()
        return self.result.clone()


class Replayed:
    """A function of tensors whose launches are recorded, once its inputs' shapes repeat on a GPU.

    It must not wait for the GPU, and no Python of its own runs in a replay. Only one recording is
    held, and with it the memory of one call.
    """

    def __init__(self, function: Callable[..., Tensor], enabled: bool = True) -> None:
        self.function, self.enabled = function, enabled
        self._shapes: list[torch.Size] = []
        self._recording: _Recording | None = None

    def forget(self) -> None:
        """Hands the recording's memory back."""
        self._shapes, self._recording = [], None
        torch.cuda.empty_cache()

    def __call__(self, *inputs: Tensor) -> Tensor:
        if not (self.enabled and inputs[0].is_cuda):
            return self.function(*inputs)
        shapes = [x.shape for x in inputs]
        if shapes == self._shapes:
            if not self._recording and _has_room(inputs[0].device):
                self._recording = _Recording(self.function, inputs)
            return (self._recording or self.function)(*inputs)
        if self._recording and shapes[0].numel() > self._shapes[0].numel():
            self.forget()  # There was room beside it only for a call of its own size.
        if not self._recording:
            self._shapes = shapes
        return self.function(*inputs)


def is_recordable(model: nn.Module) -> bool:
    """Others' code may wait for the GPU, or count on running at each call."""
    return isinstance(model, Network) and all(
        type(part).__module__.startswith(("ssg2.", "ssg2_kernels.", "torch.nn."))
        and not (part._forward_hooks or part._forward_pre_hooks or part._backward_hooks)
        for part in model.modules()
    )


def _has_room(device: torch.device) -> bool:
    """For a recording's memory beside that of an ordinary call, which PyTorch has cached."""
    return torch.cuda.mem_get_info(device)[0] > torch.cuda.memory_reserved(device)
