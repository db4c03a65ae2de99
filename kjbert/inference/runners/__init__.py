"""The ways to run a forward pass: on the native kernels, on XLA and in onnxruntime."""
