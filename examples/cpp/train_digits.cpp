// Trains a small CNN on scikit-learn's 8 x 8 digits, with no Python. docs/training.md says how to
// get the file. With --stock it uses libtorch's own layers and optimizer, from the same start.

#include <opkiln/opkiln.h>
#include <opkiln/optimizers.h>
#include <torch/torch.h>

#include <algorithm>
#include <cstdio>
#include <fstream>
#include <sstream>

namespace {

using torch::Tensor;

// Each line has 64 pixels from 0 to 16, and then the digit.
Tensor read_table(const std::string& path) {
  std::ifstream file(path);
  if (!file) throw std::runtime_error("cannot open " + path);
  std::vector<float> values;
  std::string line;
  for (int number = 1; std::getline(file, line); ++number) {
    std::replace(line.begin(), line.end(), ',', ' ');
    std::istringstream fields(line);
    const std::vector<float> row(std::istream_iterator<float>(fields), {});
    if (row.empty() && fields.eof()) continue;
    if (row.size() != 65 || row.back() < 0 || row.back() > 9) {
      throw std::runtime_error(c10::str(path, ", line ", number,
                                        ": expected 64 pixels and a digit,",
                                        " uncompressed, with no header or byte-order mark"));
    }
    values.insert(values.end(), row.begin(), row.end());
  }
  Tensor table = torch::tensor(values).view({-1, 65});
  if (table.size(0) < 100) throw std::runtime_error(path + " has fewer than 100 digits");
  return table;
}

// libtorch's modules hold the state, and opkiln's operators do the work.
class Network : public torch::nn::Module {
 public:
  explicit Network(bool is_stock) : is_stock_(is_stock) {
    for (const auto& [in, out] : {std::pair{1, 16}, {16, 32}}) {
      const auto options = torch::nn::Conv2dOptions(in, out, 3).padding(1).bias(false);
      stages_.emplace_back(register_module(c10::str("conv", out), torch::nn::Conv2d(options)),
                           register_module(c10::str("norm", out), torch::nn::BatchNorm2d(out)));
    }
    head_ = register_module("head", torch::nn::Linear(128, 10));
  }

  Tensor forward(Tensor x) {
    for (auto& [conv, norm] : stages_) {
      if (is_stock_) {
        x = torch::max_pool2d(norm(conv(x)).relu(), 2);
      } else {
        x = opkiln::relu_forward(normalize(*norm, conv(x)));
        x = std::get<0>(opkiln::max_pool2d_forward(x, 2, 2, 2, 2, 0, 0));
      }
    }
    if (is_stock_) return head_(x.flatten(1));
    return opkiln::vector_add(opkiln::matmul(x.flatten(1), head_->weight.t()), head_->bias);
  }

 private:
  Tensor normalize(torch::nn::BatchNorm2dImpl& norm, const Tensor& x) const {
    if (!is_training()) {
      return opkiln::batch_norm_forward(x, norm.weight, norm.bias, norm.running_mean,
                                        norm.running_var);
    }
    const auto [out, mean, var] = opkiln::batch_norm_train(x, norm.weight, norm.bias);
    const int64_t count = x.numel() / x.size(1);
    norm.running_mean.lerp_(mean.detach(), 0.1);
    norm.running_var.lerp_(var.detach() * count / (count - 1), 0.1);
    return out;
  }

  bool is_stock_;
  std::vector<std::pair<torch::nn::Conv2d, torch::nn::BatchNorm2d>> stages_;
  torch::nn::Linear head_ = nullptr;
};

void train(const Tensor& table, bool is_stock) {
  constexpr int64_t kBatch = 64;
  const torch::Device device =
      torch::cuda::is_available() && opkiln::has_cuda() ? torch::kCUDA : torch::kCPU;
  at::globalContext().setAllowTF32CuDNN(false);  // so that the two loss curves can be compared
  std::printf("device: %s\n", device.str().c_str());

  torch::manual_seed(0);
  const Tensor shuffled = table.index_select(0, torch::randperm(table.size(0))).to(device);
  const Tensor images = shuffled.slice(1, 0, 64).reshape({-1, 1, 8, 8}) / 16;
  const Tensor labels = shuffled.select(1, 64).to(torch::kLong);
  const int64_t held_out = table.size(0) / 5;

  Network network(is_stock);
  network.to(device);
  const torch::optim::AdamWOptions options(3e-3);
  const auto optimizer =
      is_stock ? std::make_unique<torch::optim::AdamW>(network.parameters(), options)
               : std::make_unique<opkiln::optim::AdamW>(network.parameters(), options);

  for (int epoch = 1; epoch <= 8; ++epoch) {
    network.train();
    const Tensor order = torch::randperm(table.size(0) - held_out) + held_out;
    std::vector<Tensor> losses;
    for (const Tensor& batch : order.unfold(0, kBatch, kBatch).to(device).unbind()) {
      optimizer->zero_grad();
      const Tensor loss = torch::cross_entropy_loss(network.forward(images.index_select(0, batch)),
                                                    labels.index_select(0, batch));
      loss.backward();
      optimizer->step();
      losses.push_back(loss.detach());
    }
    network.eval();
    const torch::NoGradGuard without_gradients;
    const Tensor guesses = network.forward(images.slice(0, 0, held_out)).argmax(1);
    const Tensor right = guesses.eq(labels.slice(0, 0, held_out)).to(torch::kFloat).mean();
    std::printf("epoch %d: loss %.5f, held out %.1f%%\n", epoch,
                torch::stack(losses).mean().item<double>(), 100 * right.item<double>());
    std::fflush(stdout);
  }
}

}  // namespace

int main(int count, char** words) {
  const bool is_stock = count == 3 && std::string_view(words[2]) == "--stock";
  if (count != 2 && !is_stock) {
    std::fputs("usage: train_digits DIGITS.csv [--stock]\n", stderr);
    return 2;
  }
  try {
    train(read_table(words[1]), is_stock);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "train_digits: %s\n", error.what());
    return 1;
  }
}
