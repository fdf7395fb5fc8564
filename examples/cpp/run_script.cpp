// Runs the module that examples/tour.py saves. Linking opkiln is enough: no header is needed.

#include <ATen/ops/randn.h>
#include <torch/csrc/jit/serialization/import.h>

#include <iostream>

int main(int argc, char** argv) try {
  if (argc != 2) {
    std::cerr << "usage: run_script head.pt\n";
    return 2;
  }
  std::cout << torch::jit::load(argv[1]).forward({at::randn({4, 16})}) << '\n';
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
