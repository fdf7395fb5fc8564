// With no Python: samples, takes a gradient through GELU, and runs a TorchScript module.
//
//   python examples/tour.py head.pt && tour head.pt

#include <opkiln/opkiln.h>
#include <torch/cuda.h>
#include <torch/script.h>

#include <iomanip>
#include <iostream>

namespace {

template <class Number>
void print(const char* label, const at::Tensor& values) {
  std::cout << label << ':' << std::fixed << std::setprecision(4);
  for (int64_t i = 0; i < values.size(0); ++i) std::cout << ' ' << values[i].item<Number>();
  std::cout << '\n';
}

}  // namespace

int main(int argc, char** argv) try {
  const at::Device device =
      opkiln::has_cuda() && torch::cuda::is_available() ? at::kCUDA : at::kCPU;
  std::cout << "device: " << device << '\n';

  const at::Tensor logits = torch::arange(1000.0, device).expand({4, 1000});
  const auto [tokens, logprobs] = opkiln::sample(logits, /*temperature=*/2.0, /*top_k=*/3);
  print<int64_t>("tokens", tokens);

  const at::Tensor x = torch::tensor({-1.0, 0.0, 1.0}, at::device(device).requires_grad(true));
  opkiln::gelu_forward(x).sum().backward();
  print<float>("slopes of GELU", x.grad());

  if (argc > 1) {
    torch::jit::Module head = torch::jit::load(argv[1], device);
    const c10::IValue result = head.forward({torch::randn({4, 16}, device)});
    print<int64_t>("tokens from TorchScript", result.toTupleRef().elements()[0].toTensor());
  }
  return 0;
} catch (const c10::Error& error) {
  std::cerr << error.what_without_backtrace() << '\n';
  return 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
