"""CUDA graphs: replay a recorded pass, where launching the kernels takes longer than running them."""

import threading
from collections.abc import Callable

import torch
from torch import Tensor

from eccomamba_app.network import selective_scan

MAX_PIXELS = 500_000  # larger batches keep the GPU busy by themselves
MAX_GRAPHS = 4  # each holds on to its activations


class Replayed:
    """Records `function` when an input's shape comes a second time in a row."""

    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        self.function = function
        self.graphs: dict[object, tuple[torch.cuda.CUDAGraph, Tensor, Tensor]] = {}
        self._last: object = None
        self._lock = threading.Lock()

    def __call__(self, x: Tensor) -> Tensor:
        if x[:, 0].numel() > MAX_PIXELS:
            return self.function(x)
        key = x.shape, x.dtype, selective_scan.kernel_name(x.device)
        with self._lock, torch.cuda.device(x.device):
            repeated, self._last = key == self._last, key
            if key not in self.graphs:
                if not repeated:
                    return self.function(x)
                if len(self.graphs) == MAX_GRAPHS:
                    del self.graphs[next(iter(self.graphs))]
                self.graphs[key] = self._record(x.clone())
            graph, source, result = self.graphs[key]
            source.copy_(x)
            graph.replay()
            return result.clone()

    def _record(self, source: Tensor) -> tuple[torch.cuda.CUDAGraph, Tensor, Tensor]:
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):  # libraries set up their workspaces once for each stream
            self.function(source)
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            result = self.function(source)
        return graph, source, result
