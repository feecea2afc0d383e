#!/usr/bin/env bash
# A few search steps on timm's DeiT-S at 224 px, and a check of the extracted subnet.
# --help lists the flags; a later one wins.
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"
run_module vit_search.extraction --arch timm:deit_small_patch16_224.fb_in1k --pretrained \
  --dataset folder --data_dir data/imagenet-sample --limit_train 96 --limit_test 32 --batch_size 8 \
  --search_epochs 1 --target_flops 0.5 "$@"
