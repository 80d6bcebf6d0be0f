"""The benchmarks. The names here need no imports, so that `--help` can list them."""

OURS = "lmlt-arch"
PLAIN = "plain"
LIMIT = "limit"
SWINIR = "swinir-light"
OPENVINO = "openvino"
ONNXRUNTIME = "onnxruntime"
COMPILE = "compile"
PEER_NAMES = (OPENVINO, ONNXRUNTIME, COMPILE)
GRID = [f"{name}_x{s}" for s in (4, 2) for name in ("LMLT_Tiny", "LMLT_Large", "ESCANet_Base")]
