"""The least work of a matrix product."""

from profile_run.profiler.workloads import Cost


def gemm_cost(tokens: int, inputs: int, outputs: int) -> Cost:
    return Cost(2 * (inputs * outputs + tokens * (inputs + outputs)), bf16_flops=2 * tokens * inputs * outputs)


def product_cost(size: int, flops: int, element_size: int) -> Cost:
    return Cost(size, fp8_flops=flops) if element_size == 1 else Cost(size, bf16_flops=flops)
