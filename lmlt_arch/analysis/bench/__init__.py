"""The benchmarks. The names here need no imports, so that `--help` can list them."""

OURS, PLAIN, LIMIT, SWINIR = "lmlt-arch", "plain", "limit", "swinir-light"
OPENVINO, ONNXRUNTIME, COMPILE = PEER_NAMES = ("openvino", "onnxruntime", "compile")
