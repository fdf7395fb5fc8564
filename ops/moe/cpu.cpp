// Experts on the CPU. The pairs of a token and one of its experts are sorted by expert, so that
// each chosen expert makes one product. All is computed in at least float32, and rounded once.

#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>

#include <algorithm>
#include <limits>

#include "ops/elementwise.h"
#include "ops/moe/experts.h"

namespace opkiln::ops {
namespace {

using at::Tensor;

// The dispatcher, which would undo a lazy negation, does not look into an optional list.
Tensor widened(const Tensor& tensor) {
  return tensor.resolve_neg().to(c10::promoteTypes(tensor.scalar_type(), at::kFloat));
}

class Grouping {
 public:
  struct Group {
    Tensor of(const Tensor& sorted) const { return sorted.narrow(0, first, count); }

    int64_t expert;
    int64_t first;
    int64_t count;
  };

  Grouping(const Tensor& given, int64_t experts) : places_(at::empty(given.sizes(), at::kLong)) {
    const Tensor dense = given.to(at::kLong).contiguous();
    const int64_t* ids = dense.const_data_ptr<int64_t>();
    for (int64_t pair = 0; pair < dense.numel(); ++pair) {
      if (ids[pair] >= 0 && ids[pair] < experts) pairs_.push_back(pair);
    }
    std::stable_sort(pairs_.begin(), pairs_.end(),
                     [ids](int64_t a, int64_t b) { return ids[a] < ids[b]; });
    int64_t* places = places_.mutable_data_ptr<int64_t>();
    for (int64_t pair = 0; pair < dense.numel(); ++pair) places[pair] = size() + (ids[pair] != -1);
    for (int64_t place = 0; place < size(); ++place) {
      const int64_t expert = ids[pairs_[place]];
      if (groups.empty() || groups.back().expert != expert) groups.push_back({expert, place, 0});
      ++groups.back().count;
      places[pairs_[place]] = place;
    }
  }

  int64_t size() const { return std::ssize(pairs_); }

  // The sorted rows of a tensor that has one for each token, or for each pair.
  Tensor sort(const Tensor& x) const {
    const Tensor sources = at::empty({size()}, at::kLong);
    const int64_t pairs_per_row = x.dim() == 2 ? places_.size(1) : 1;
    std::transform(pairs_.begin(), pairs_.end(), sources.mutable_data_ptr<int64_t>(),
                   [=](int64_t pair) { return pair / pairs_per_row; });
    return widened(x.flatten(0, -2)).index_select(0, sources);
  }

  // Room for sorted results. Two more rows are those of an id of -1 and of one out of range.
  Tensor new_results(const Tensor& like, int64_t width) const {
    Tensor results = at::empty({size() + 2, width}, like.options());
    results[size()].zero_();
    results[size() + 1].fill_(std::numeric_limits<float>::quiet_NaN());
    return results;
  }

  // [tokens, k]: each pair's row of those.
  const Tensor& places() const { return places_; }

  void unsort(const Tensor& out, const Tensor& results) const {
    out.flatten(0, 1).copy_(results.index_select(0, places_.flatten()));
  }

  std::vector<Group> groups;

 private:
  std::vector<int64_t> pairs_;
  Tensor places_;
};

// The results for each of `parts`.
std::vector<Tensor> multiply_sorted(const Grouping& grouping, const Tensor& x,
                                    std::span<const WeightPart> parts) {
  std::vector<Tensor> results;
  std::vector<Product> products;
  for (const auto& [weight, bias] : parts) {
    const Tensor& out = results.emplace_back(grouping.new_results(x, weight.data().size(1)));
    for (const Grouping::Group& group : grouping.groups) {
      const Tensor added = bias.defined() ? widened(bias[group.expert]).contiguous() : bias;
      if (weight.data().numel() > 0) {
        products.push_back(
            {group.of(out), group.of(x), {weight.expert(group.expert).readable(), added}});
      } else {
        added.defined() ? group.of(out).copy_(added) : group.of(out).zero_();
      }
    }
  }
  multiply_together(products);
  return results;
}

void multiply_on_cpu(const Tensor& out, const Tensor& x, const WeightPart& experts,
                     const Tensor& ids) {
  const Grouping grouping(ids, experts.weight.data().size(0));
  grouping.unsort(out, multiply_sorted(grouping, grouping.sort(x), {&experts, 1})[0]);
}

void multiply_backward_on_cpu(const Tensor& out, const Tensor& grad, const GgufWeight& experts,
                              const Tensor& ids) {
  const Grouping grouping(ids, experts.data().size(0));
  const Tensor sorted = grouping.sort(grad);
  const Tensor results = grouping.new_results(sorted, out.size(2));
  for (const Grouping::Group& group : grouping.groups) {
    if (sorted.size(1) == 0) {
      group.of(results).zero_();
    } else {
      multiply_backward(group.of(results), group.of(sorted), experts.expert(group.expert));
    }
  }
  grouping.unsort(out, results);
}

void run_layer_on_cpu(const Tensor& out, const Tensor& x, const Routing& given,
                      const ExpertLayer& layer) {
  const Routing routing = given.resolved();
  const std::span parts(layer.parts);
  const Grouping grouping(routing.ids, parts[0].weight.data().size(0));
  const std::vector<Tensor> both = multiply_sorted(grouping, grouping.sort(x), parts.first(2));
  const Tensor results =
      multiply_sorted(grouping, apply_gate(both[0], both[1], layer.activation), parts.last(1))[0];
  const Tensor factors = widened(routing.weights);
  Tensor sum = at::zeros(out.sizes(), results.options());
  for (int64_t choice = 0; choice < routing.top_k; ++choice) {
    sum.add_(results.index_select(0, grouping.places().select(1, choice))
                 .mul_(factors.narrow(1, choice, 1)));
  }
  if (const auto& shared = layer.shared)
    sum.add_(
        shared->apply(widened(x), layer.activation).mul_(ops::sigmoid_forward(shared->logits)));
  out.copy_(layer.residual.defined() ? sum.add_(layer.residual) : sum);
}

}  // namespace

const ExpertBackend kCpuExperts{multiply_on_cpu, multiply_backward_on_cpu, run_layer_on_cpu};

}  // namespace opkiln::ops
