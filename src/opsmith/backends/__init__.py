"""From a plan to code that runs: on the CPU, or on CUDA."""
