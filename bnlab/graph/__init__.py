"""ONNX in: the checked loader, opset rules, and the passes over a graph."""
