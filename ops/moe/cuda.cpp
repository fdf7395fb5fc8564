// Experts on CUDA. The pairs are grouped on the GPU, and the host reads no count.

#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>

#include "kernels/gguf/plan/experts.h"
#include "kernels/moe/moe.h"
#include "ops/backend.h"
#include "ops/elementwise.h"
#include "ops/moe/experts.h"

namespace opkiln::ops {
namespace {

using at::Tensor;
using kernels::gguf::expert_route;
using kernels::gguf::ExpertParams;
using kernels::gguf::ExpertRoute;
using kernels::gguf::ExpertWeight;

// The tensors that one call's kernels read. A kernel may read some before the one before it has
// ended, so any copies are made before the first product.
class KernelInputs {
 public:
  template <class T = void>
  const T* dense(const Tensor& tensor) {
    if (!tensor.defined()) return nullptr;
    // The dispatcher, which would undo a lazy negation, does not look into an optional list.
    return static_cast<const T*>(
        kept_.emplace_back(aligned_dense(tensor.resolve_neg())).const_data_ptr());
  }

  kernels::Indices ids(const Tensor& given) {
    return indices_of(kept_.emplace_back(given.reshape(-1)));
  }

  // Of [experts, rows, bytes_per_row], or of one matrix.
  ExpertWeight weight(const WeightPart& part) {
    const GgufWeight readable = part.weight.readable();
    const Tensor& data = kept_.emplace_back(readable.data());
    return {.type = readable.layout().id,
            .expert_stride = data.dim() == 3 ? data.stride(0) * data.element_size() : 0,
            .row_stride = data.stride(-2) * data.element_size(),
            .first = {static_cast<const uint8_t*>(data.const_data_ptr()), dense(part.bias),
                      dense<float>(readable.scale())}};
  }

  ExpertParams product(const WeightPart& part, const Tensor& x, int64_t pairs) {
    return {.dtype = dtype_of(x),
            .experts = static_cast<int>(part.weight.data().size(0)),
            .rows = static_cast<int>(part.weight.data().size(1)),
            .columns = static_cast<int>(part.weight.columns().expect_int()),
            .routed = weight(part),
            .pairs = static_cast<int>(pairs)};
  }

 private:
  c10::SmallVector<Tensor, 16> kept_;
};

// Sorts one call's pairs, and runs its products in that order.
class SortedPairs {
 public:
  // `sort` or `route` then fills the groups.
  SortedPairs(const Tensor& like, ExpertRoute route, const ExpertParams& product)
      : options_(like.options()),
        route_(route),
        experts_(product.experts),
        pairs_(product.pairs),
        places_(pairs_ + product.shared_rows) {
    if (pairs_ == 0) return;
    groups_.sizes = group_sizes(route, pairs_, product.experts, kernels::current_gpu());
    groups_.capacity = kernels::gguf::max_groups(pairs_, product.experts, groups_.sizes.rows[0]);
    // The counts take the room of one group.
    const int64_t list_words = 4 * (1 + int64_t{groups_.sizes.lists} * groups_.capacity);
    words_ = at::empty({list_words + pairs_ + pairs_}, options_.dtype(at::kInt));
    groups_.counts = words_.mutable_data_ptr<int>();
    groups_.lists = reinterpret_cast<kernels::moe::Group*>(groups_.counts) + 1;
    groups_.pairs = groups_.counts + list_words;
    groups_.places = groups_.pairs + pairs_;
  }

  void sort(kernels::Indices ids) const {
    if (pairs_ > 0) run_on_current_gpu(kernels::moe::GroupParams{ids, pairs_, experts_, groups_});
  }

  // Returns the pairs' weights.
  Tensor route(const Routing& given, KernelInputs& inputs) const {
    if (!given.logits.defined() || pairs_ != given.top_k ||
        !kernels::moe::routes_in_registers(experts_, given.top_k)) {
      const Routing routing = given.resolved();
      sort(inputs.ids(routing.ids));
      return routing.weights;
    }
    Tensor weights = at::empty({pairs_}, options_.dtype(at::kFloat));
    const Tensor ids = at::empty({pairs_}, options_.dtype(at::kLong));
    run_on_current_gpu(kernels::moe::RouteParams{.dtype = kernels::DType::kFloat32,
                                                 .logits = inputs.dense(given.logits),
                                                 .tokens = 1,
                                                 .experts = experts_,
                                                 .top_k = given.top_k,
                                                 .renormalize = true,
                                                 .weights = weights.mutable_data_ptr(),
                                                 .ids = ids.mutable_data_ptr<int64_t>(),
                                                 .groups = groups_});
    return weights;
  }

  // x as the products read it.
  struct Rows {
    const void* data;
    int pairs_per_row;
    Tensor kept;
  };

  Rows arrange(const void* x, int width, int64_t pairs_per_row) const {
    Rows rows{x, static_cast<int>(pairs_per_row)};
    if (route_ != ExpertRoute::kGemm || pairs_ == 0) return rows;
    const Tensor sorted = new_rows(width);
    run_on_current_gpu(kernels::moe::GatherParams{x, pairs_, rows.pairs_per_row, width,
                                                  groups_.places, sorted.mutable_data_ptr()});
    return of_places(sorted);
  }

  static Rows of_places(const Tensor& sorted) { return {sorted.const_data_ptr(), 0, sorted}; }

  Tensor new_rows(int width) const { return at::empty({places_, width}, options_); }

  Tensor multiply(ExpertParams product, const Rows& x, Tensor out) const {
    if (pairs_ == 0 || product.experts == 0 || out.numel() == 0) return out;
    product.route = route_;
    product.x = x.data;
    product.pairs_per_x_row = x.pairs_per_row;
    product.out = out.mutable_data_ptr();
    product.groups = groups_;
    run_on_current_gpu(product);
    return out;
  }

  // To rows of `out` that are each the sum of `terms` pairs.
  kernels::moe::CombineParams combination(const Tensor& out, const Tensor& sorted,
                                          int64_t terms) const {
    return {.dtype = dtype_of(out),
            .sorted = sorted.defined() ? sorted.const_data_ptr() : nullptr,
            .fills_only = !sorted.defined(),
            .places = groups_.places,
            .rows = static_cast<int>(out.numel() / out.size(-1)),
            .terms = static_cast<int>(terms),
            .width = static_cast<int>(out.size(-1)),
            .out = out.mutable_data_ptr()};
  }

 private:
  at::TensorOptions options_;
  ExpertRoute route_;
  int experts_;
  int pairs_;
  int places_;
  Tensor words_;
  kernels::moe::Groups groups_{};
};

void multiply_on_cuda(const Tensor& out, const Tensor& x, const WeightPart& experts,
                      const Tensor& ids) {
  const c10::cuda::CUDAGuard guard(x.device());
  KernelInputs inputs;
  const ExpertParams product = inputs.product(experts, x, ids.numel());
  const SortedPairs pairs(x, expert_route({&product, 1}, kernels::current_gpu()), product);
  pairs.sort(inputs.ids(ids));
  const Tensor results = pairs.multiply(
      product, pairs.arrange(inputs.dense(x), product.columns, x.dim() == 2 ? ids.size(1) : 1),
      pairs.new_rows(product.rows));
  run_on_current_gpu(pairs.combination(out, results, 1));
}

void multiply_backward_on_cuda(const Tensor& out, const Tensor& grad, const GgufWeight& experts,
                               const Tensor& ids) {
  const c10::cuda::CUDAGuard guard(grad.device());
  KernelInputs inputs;
  ExpertParams product = inputs.product({experts}, grad, ids.numel());
  product.is_transposed = true;
  const SortedPairs pairs(grad, expert_route({&product, 1}, kernels::current_gpu()), product);
  pairs.sort(inputs.ids(ids));
  pairs.multiply(product, pairs.arrange(inputs.dense(grad), product.rows, 1), out);
  run_on_current_gpu(pairs.combination(out, {}, 1));
}

// A layer's products: the gated one, or else gate and up apart; and then down.
class LayerProducts {
 public:
  LayerProducts(KernelInputs& inputs, const Tensor& x, const Routing& routing,
                const ExpertLayer& layer) {
    for (const WeightPart& part : layer.parts)
      all_.push_back(inputs.product(part, x, x.size(0) * routing.top_k));
    const kernels::Gpu gpu = kernels::current_gpu();
    route = expert_route(all_, gpu);
    if (route == ExpertRoute::kPlain || !are_alike(all_[0].routed, all_[1].routed)) return;
    all_[0].routed.up = all_[1].routed.first;
    all_[0].is_gated = true;
    all_[0].gate = kernels::math::Gate<float>::of(layer.activation);
    all_.erase(all_.begin() + 1);
    if (route != ExpertRoute::kGemv) return;

    down().follows_gate = true;
    if (layer.shared && layer.shared->gate_and_up.data().size(0) == 2 * int64_t{first().rows}) {
      ExpertWeight& both = first().shared = inputs.weight({layer.shared->gate_and_up});
      both.up.data = both.first.data + both.row_stride;
      both.row_stride *= 2;
      down().shared = inputs.weight({layer.shared->down});
    }
    if (x.size(0) == 1 && layer.shared.has_value() == first().shared.is_given())
      first().choice.top_k = down().choice.top_k = static_cast<int>(routing.top_k);
    route = expert_route(all_, gpu);
    if (route == ExpertRoute::kGemm) first().shared = down().shared = {};
    if (first().shared.is_given())
      first().shared_rows = down().shared_rows = static_cast<int>(x.size(0));
  }

  ExpertParams& first() { return all_.front(); }
  ExpertParams& up() { return all_[1]; }
  ExpertParams& down() { return all_.back(); }

  ExpertRoute route;

 private:
  static bool are_alike(const ExpertWeight& a, const ExpertWeight& b) {
    return a.type == b.type && a.expert_stride == b.expert_stride && a.row_stride == b.row_stride &&
           (a.first.bias == nullptr) == (b.first.bias == nullptr) &&
           (a.first.scale == nullptr) == (b.first.scale == nullptr);
  }

  c10::SmallVector<ExpertParams, 3> all_;
};

void run_one_token(const Tensor& out, const Tensor& x, const Routing& given,
                   const ExpertLayer& layer, KernelInputs& inputs, LayerProducts& products) {
  ExpertParams& gated = products.first();
  ExpertParams& down = products.down();
  if (given.logits.defined() && kernels::moe::routes_in_registers(down.experts, given.top_k)) {
    down.choice.logits = inputs.dense<float>(given.logits);
  } else {
    const Routing routing = given.resolved();
    down.choice.ids = inputs.ids(routing.ids);
    down.choice.weights = inputs.dense<float>(routing.weights.to(at::kFloat));
  }
  if (layer.shared) down.choice.shared_logit = inputs.dense<float>(layer.shared->logits);
  down.residual = inputs.dense(layer.residual);
  gated.choice = down.choice;
  gated.route = down.route = products.route;
  const Tensor hidden = at::empty({given.top_k + 1, gated.rows}, x.options());
  gated.x = inputs.dense(x);
  down.x = gated.out = hidden.mutable_data_ptr();
  down.out = out.mutable_data_ptr();
  run_on_current_gpu(gated);
  run_on_current_gpu(down);
}

void run_layer_on_cuda(const Tensor& out, const Tensor& x, const Routing& given,
                       const ExpertLayer& layer) {
  const c10::cuda::CUDAGuard guard(x.device());
  KernelInputs inputs;
  LayerProducts products(inputs, x, given, layer);
  if (products.route == ExpertRoute::kOneToken)
    return run_one_token(out, x, given, layer, inputs, products);

  const ExpertParams& first = products.first();
  const SortedPairs pairs(x, products.route, first);
  const Tensor weights = pairs.route(given, inputs);
  Tensor hidden;
  {
    const SortedPairs::Rows rows = pairs.arrange(inputs.dense(x), first.columns, given.top_k);
    if (first.is_gated) {
      hidden = pairs.multiply(first, rows, pairs.new_rows(first.rows));
    } else {
      // The gate also reads the places that no pair took.
      const auto apart = [&](const ExpertParams& product) {
        return pairs.multiply(product, rows, pairs.new_rows(first.rows).zero_());
      };
      hidden = apply_gate(apart(first), apart(products.up()), layer.activation);
    }
  }
  const Tensor results = pairs.multiply(products.down(), SortedPairs::of_places(hidden),
                                        pairs.new_rows(first.columns));

  kernels::moe::CombineParams sum = pairs.combination(out, results, given.top_k);
  sum.weights = inputs.dense(weights.to(c10::promoteTypes(x.scalar_type(), at::kFloat)));
  sum.residual = inputs.dense(layer.residual);
  if (layer.shared) {
    sum.shared = inputs.dense(first.shared.is_given() ? results.slice(0, first.pairs)
                                                      : layer.shared->apply(x, layer.activation));
    sum.shared_logits = inputs.dense<float>(layer.shared->logits);
  }
  run_on_current_gpu(sum);
}

}  // namespace

const ExpertBackend kCudaExperts{multiply_on_cuda, multiply_backward_on_cuda, run_layer_on_cuda};

}  // namespace opkiln::ops
