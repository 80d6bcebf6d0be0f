"""Runs one image through ncnn: python ncnn_runner.py MODEL.param INPUT.npy OUTPUT.npy

It is a process of its own, since ncnn does not check shapes, and a faulty model can crash it.
"""

import sys
from pathlib import Path

import ncnn
import numpy as np


def main(param: str, source: str, target: str) -> None:
    with ncnn.Net() as net:
        net.opt.use_fp16_packed = net.opt.use_fp16_storage = net.opt.use_fp16_arithmetic = False
        if net.load_param(param) or net.load_model(str(Path(param).with_suffix(".bin"))):
            sys.exit("ncnn cannot load the model. It may lack a layer that the network needs.")
        image = np.load(source)  # a Mat does not keep its array alive
        with net.create_extractor() as extractor:
            extractor.input("in0", ncnn.Mat(image).clone())
            status, output = extractor.extract("out0")
            if status:
                sys.exit("ncnn cannot run the model.")
            np.save(target, np.array(output))


if __name__ == "__main__":
    main(*sys.argv[1:])
