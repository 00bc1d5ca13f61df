"""Time and memory of the attention read by prompt length: python -m benchmarks.attention_read

Needs no vLLM, and uses a GPU if there is one. The cache has an 8B model's shape.
"""

import time

import torch
from torch.profiler import ProfilerActivity, profile

from benchmarks.intervals import interval
from haltline.probes.attention import PagedLayer, read_attention

LAYERS, HEADS, KV_HEADS, HEAD, BLOCK = 32, 32, 8, 128, 16


def megabytes_allocated(read, device):
    activity = ProfilerActivity.CUDA if device == "cuda" else ProfilerActivity.CPU
    with profile(activities=[activity], profile_memory=True) as profiled:
        read()
    usage = "self_device_memory_usage" if device == "cuda" else "self_cpu_memory_usage"
    sizes = [getattr(event, usage) for event in profiled.events()]
    return sum(size for size in sizes if size > 0) / 1e6, max(sizes) / 1e6


def main():
    device = "cuda" if torch.cuda.is_available() else "cpu"
    queries = torch.randn(LAYERS, HEADS, HEAD, device=device)
    print(f"| tokens | ms on {device} | MB allocated in all | largest tensor, MB |")
    print("| --- | --- | --- | --- |")
    for length in (128, 2048, 8192):
        blocks = length // BLOCK
        cache = torch.randn(blocks, KV_HEADS, BLOCK, 2 * HEAD, device=device).bfloat16()
        table = torch.randperm(blocks, device=device)[None]
        layers = [PagedLayer(cache, table, "interleaved", HEAD**-0.5)] * LAYERS

        def read(layers=layers, length=length):
            return read_attention(layers, queries, 0, length, 3).cpu()

        seconds = []
        for _ in range(6):
            started = time.perf_counter()
            read()
            seconds.append(time.perf_counter() - started)
        total, largest = megabytes_allocated(read, device)
        print(f"| {length} | {interval(seconds[1:], 1e3, 1)} | {total:.0f} | {largest:.0f} |")


if __name__ == "__main__":
    main()
