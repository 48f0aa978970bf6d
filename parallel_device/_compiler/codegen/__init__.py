"""Writing kernels as LLVM IR, and compiling that. Only this folder imports llvmlite."""
