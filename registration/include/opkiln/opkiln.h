// opkiln's C++ API. Every function goes through PyTorch's dispatcher, so autograd, tracing and
// profiling see it. docs/operators.md has the rules for each.
#pragma once

#include <opkiln/attention.h>
#include <opkiln/build.h>
#include <opkiln/elementwise.h>
#include <opkiln/gguf.h>
#include <opkiln/linear_attention.h>
#include <opkiln/lora.h>
#include <opkiln/matmul.h>
#include <opkiln/moe.h>
#include <opkiln/norm.h>
#include <opkiln/optim.h>
#include <opkiln/pooling.h>
#include <opkiln/rope.h>
#include <opkiln/sampling.h>
#include <opkiln/softmax.h>
