"""The NVIDIA backend: Triton kernels, cuBLAS and bitsandbytes products, and CUDA graphs."""
