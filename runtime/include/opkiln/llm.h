// Whole models: a GGUF file in, tokens and text out.
#pragma once

#include <opkiln/llm/adapter.h>
#include <opkiln/llm/engine.h>
#include <opkiln/llm/model.h>
#include <opkiln/llm/vocabulary.h>
