"""`pytest --memcheck`: compute-sanitizer cannot see the bounds of tensors that share a cached allocation."""

import torch

installed = False


def install():
    """Give each tensor an allocation of its own, except while a graph is captured, which forbids that."""
    global installed
    installed = True
    begin, end = torch.cuda.CUDAGraph.capture_begin, torch.cuda.CUDAGraph.capture_end

    def capture_begin(*arguments, **options):
        torch.cuda.caching_allocator_enable(True)
        begin(*arguments, **options)

    def capture_end(graph):
        end(graph)
        torch.cuda.caching_allocator_enable(False)

    torch.cuda.CUDAGraph.capture_begin, torch.cuda.CUDAGraph.capture_end = capture_begin, capture_end
    torch.cuda.init()
    torch.cuda.caching_allocator_enable(False)
