#!/usr/bin/env bash
# 16-bit sparse files against the fastest dense int8, on three ResNets and DistilBERT.
# It needs NNCF and OpenVINO. --help lists the flags. ONLY_AVX2=1 hides AVX-512 and VNNI.
source "$(dirname "$(realpath "${BASH_SOURCE[0]}")")/../common.sh"
run_module deployment.sparse_speed "$@"
