"""What is particular to SIMD code and to CUDA."""
