"""Measurements that are too slow or too noisy for a test. Run each as `python -m benchmarks.NAME`."""
