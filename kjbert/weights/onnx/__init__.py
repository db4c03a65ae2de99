"""The ONNX exports."""
