"""The benchmarks. The names here need no imports, so that `--help` can list them."""

OURS, PLAIN, LIMIT, SWINIR = "lmlt-arch", "plain", "limit", "swinir-light"
OPENVINO, ONNXRUNTIME, COMPILE = PEER_NAMES = ("openvino", "onnxruntime", "compile")
GRID = [f"{name}_x{s}" for s in (4, 2) for name in ("LMLT_Tiny", "LMLT_Large", "ESCANet_Base")]
