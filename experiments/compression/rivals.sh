#!/usr/bin/env bash
# compress on public models, beside the fastest int8 of ONNX Runtime and NNCF.
# The rivals need `pip install nncf openvino`. --help lists the flags.
source "$(dirname "$(realpath "${BASH_SOURCE[0]}")")/../common.sh"
run_module compression.rivals "$@"
