"""Other libraries, each as a script that the benchmarks can run."""
