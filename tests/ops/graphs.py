"""CUDA-graph capture for the tests."""

import torch


def captured(step):
    """A function that replays `step` and returns its results. The warm-up runs on the stream of the capture."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        results = step()

    def replay():
        graph.replay()
        return results

    return replay
