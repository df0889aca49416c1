"""Compiler options for an update step. They change speed alone, and a GPU ignores them."""

# The default schedule interleaves the networks' layers, which keeps pushing them out of a core's cache.
FAST_CPU = {
    "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
    "xla_cpu_prefer_vector_width": 512,
    "xla_cpu_copy_insertion_use_region_analysis": True,
}
