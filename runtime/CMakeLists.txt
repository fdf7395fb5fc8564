function(add_runtime_part name)
  add_library(${name} OBJECT ${ARGN})
  target_include_directories(${name} PUBLIC include ${PROJECT_SOURCE_DIR}/registration/include)
  target_link_libraries(${name} PRIVATE opkiln_settings)
endfunction()

# All that parses a file's header. It needs no torch, so the fuzzer builds in seconds.
add_runtime_part(opkiln_reader gguf/header.cpp gguf/utf8.cpp gguf/vocabulary.cpp)

add_runtime_part(opkiln_runtime
  adapter/adapter.cpp
  adapter/json.cpp
  adapter/peft.cpp
  engine/cache.cpp
  engine/channels.cpp
  engine/device.cpp
  engine/drafter.cpp
  engine/engine.cpp
  engine/inputs.cpp
  engine/ngrams.cpp
  engine/pages.cpp
  engine/pool.cpp
  engine/recurrence.cpp
  engine/runner.cpp
  engine/sampler.cpp
  engine/scheduler.cpp
  engine/sequence.cpp
  engine/speculation.cpp
  engine/states.cpp
  engine/text.cpp
  engine/windows.cpp
  gguf/file.cpp
  gguf/loader.cpp
  gguf/mapping.cpp
  gguf/settings.cpp
  layers/attention.cpp
  layers/config.cpp
  layers/delta_net.cpp
  layers/embedding.cpp
  layers/expert_lora.cpp
  layers/linear.cpp
  layers/mlp.cpp
  layers/moe.cpp
  layers/mtp.cpp
  layers/rope.cpp
  layers/transformer.cpp
  models/drafters.cpp
  models/gemma3.cpp
  models/gemma4.cpp
  models/gpt_oss.cpp
  models/llama.cpp
  models/network.cpp
  models/phi3.cpp
  models/qwen2.cpp
  models/qwen3.cpp
  models/qwen35.cpp)
target_link_libraries(opkiln_runtime PRIVATE opkiln::torch $<TARGET_NAME_IF_EXISTS:opkiln::cudart>)
target_precompile_headers(opkiln_runtime REUSE_FROM opkiln_ops)

add_runtime_part(opkiln_bindings bindings/decoder.cpp bindings/engine.cpp bindings/files.cpp)
target_link_libraries(opkiln_bindings PRIVATE opkiln::torch)
# Their time goes into compiling torch's wrappers, not into running.
target_compile_options(opkiln_bindings PRIVATE -O1)
