"""CUDA graphs. A network makes thousands of launches, which take the host longer than the GPU."""

from collections.abc import Callable

import torch
from torch import Tensor


class Replayed:
    """A function of tensors whose launches are recorded, once its inputs' shapes repeat on a GPU.

    It must not wait for the GPU, and no Python of its own runs in a replay. Only one recording is
    held, and with it the memory of one call.
    """

    def __init__(self, function: Callable[..., Tensor], enabled: bool = True) -> None:
        self.function, self.enabled = function, enabled
        self.forget()

    def forget(self) -> None:
        self._shapes: list[torch.Size] = []
        self._recording: tuple[torch.cuda.CUDAGraph, list[Tensor], Tensor] | None = None

    def __call__(self, *inputs: Tensor) -> Tensor:
        shapes = [x.shape for x in inputs]
        if shapes != self._shapes or not self.enabled or not inputs[0].is_cuda:
            if not self._recording:
                self._shapes = shapes
            return self.function(*inputs)
        if not self._recording:
            if not _has_room(inputs[0].device):
                return self.function(*inputs)
            graph, held = torch.cuda.CUDAGraph(), [x.clone() for x in inputs]
            # The data loader's thread may pin memory meanwhile.
            with torch.cuda.graph(graph, capture_error_mode="thread_local"):
                result = self.function(*held)
            self._recording = graph, held, result
        graph, held, result = self._recording
        for target, x in zip(held, inputs, strict=True):
            target.copy_(x)
        graph.replay()
        return result.clone()


def _has_room(device: torch.device) -> bool:
    """For a recording's memory beside that of an ordinary call, which PyTorch has cached."""
    return torch.cuda.mem_get_info(device)[0] > torch.cuda.memory_reserved(device)
