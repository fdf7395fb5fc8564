// Inductor gives a custom operator either the tensor to write or a clone of it, and rebuilds views
// with as_strided. Both go wrong when the tensor does not start its storage: the operator writes to
// another place, or gets a clone of other values. So a tracer never records `op` itself, but
//
//   target = is_whole(tensor) ? tensor : empty_like(tensor)
//   _op(sources=[tensor], target, ...)
//   tensor.copy_(target), unless they are the same
//
// When `_op` runs, it first fills each target from its source, unless the two are the same memory.
// A whole tensor is thus written in place, a view goes through ATen's own copy_, and nothing
// depends on a clone that Inductor made. That covers `cache[1].clone()` too, which looks whole here
// and becomes a view only when Inductor removes the clone.
//
// One case is refused. When inputs of a graph may overlap, AOTAutograd passes their common base
// instead, and keeps the first call's offsets for every later call. A decomposition cannot tell
// such inputs from views that the graph makes itself.

#include "registration/in_place.h"

#include <ATen/ops/empty_like.h>

#include <algorithm>
#include <cstring>
#include <string>
#include <unordered_map>
#include <vector>

#include "ops/mutation.h"

namespace opkiln::registration {
namespace {

using at::Tensor;
using torch::jit::Stack;

// Replaces each tensor that the operator writes by `body(label, tensor)`.
template <class Body>
void map_written(const c10::FunctionSchema& schema, Stack& stack, const Body& body) {
  auto value = stack.end() - std::ssize(schema.arguments());
  for (const c10::Argument& argument : schema.arguments()) {
    if (argument.alias_info() != nullptr && argument.alias_info()->isWrite()) {
      const char* name = argument.name().c_str();
      if (value->isTensor()) {
        *value = body(ops::Label(name), value->toTensor());
      } else {
        std::vector<Tensor> list = value->toTensorVector();
        for (int64_t i = 0; i < std::ssize(list); ++i) list[i] = body(ops::Label(name, i), list[i]);
        *value = list;
      }
    }
    ++value;
  }
}

bool is_whole(const Tensor& tensor) {
  return !tensor.is_view() && tensor.sym_storage_offset().maybe_as_int() == 0;
}

// AOTAutograd sees that two tensors of one storage lie apart only if both are contiguous.
void check_not_interleaved(ops::Operator op, c10::ArrayRef<ops::Named> written,
                           c10::ArrayRef<c10::IValue> arguments) {
  std::unordered_multimap<const c10::StorageImpl*, Tensor> by_storage;
  const auto storage_of = [](const Tensor& tensor) {
    return tensor.storage().unsafeGetStorageImpl();
  };
  const auto add = [&](const Tensor& tensor) {
    if (tensor.defined()) by_storage.emplace(storage_of(tensor), tensor);
  };
  for (const c10::IValue& value : arguments) {
    if (value.isTensor()) add(value.toTensor());
    if (value.isTensorList()) std::ranges::for_each(value.toTensorVector(), add);
  }
  for (const auto& [name, tensor] : written) {
    for (auto [other, end] = by_storage.equal_range(storage_of(tensor)); other != end; ++other) {
      TORCH_CHECK(other->second.is_same(tensor) ||
                      (tensor.is_contiguous() && other->second.is_contiguous()),
                  op, name,
                  " shares a buffer with another argument, and in compiled code both must then be "
                  "contiguous. Give each a buffer of its own, or for K and V in one buffer use "
                  "kv_cache_write_combined");
    }
  }
}

// Holds the name of the operator to call. Its handle can be had only after the library has loaded.
class Kernel : public c10::OperatorKernel {
 public:
  explicit Kernel(c10::OperatorName other) : other_(std::move(other)) {}

 protected:
  c10::OperatorHandle other() const {
    return c10::Dispatcher::singleton().findSchemaOrThrow(other_.name.c_str(),
                                                          other_.overload_name.c_str());
  }

 private:
  c10::OperatorName other_;
};

// The decomposition of `op`. Eager calls never reach it, since `op` has kernels of its own.
struct Decomposition : Kernel {
  using Kernel::Kernel;

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet /*keys*/, Stack* stack) const {
    const Stack given(stack->end() - std::ssize(op.schema().arguments()), stack->end());
    std::vector<Tensor> sources;
    std::vector<Tensor> targets;
    std::vector<ops::Label> labels;
    map_written(op.schema(), *stack, [&](ops::Label label, const Tensor& tensor) {
      labels.push_back(label);
      sources.push_back(tensor);
      return targets.emplace_back(is_whole(tensor) ? tensor : at::empty_like(tensor));
    });
    // `_op` cannot see that two tensors overlap once they have been copied.
    std::vector<ops::Named> written;
    written.reserve(sources.size());
    for (size_t i = 0; i < sources.size(); ++i) written.push_back({labels[i], sources[i]});
    const ops::Operator name{op.schema().name().c_str() + std::strlen("opkiln::")};
    ops::check_all_disjoint(name, written, {});
    check_not_interleaved(name, written, given);

    stack->emplace(stack->end() - std::ssize(op.schema().arguments()), sources);
    other().callBoxed(stack);
    for (size_t i = 0; i < sources.size(); ++i) {
      if (!targets[i].is_same(sources[i])) sources[i].copy_(targets[i]);
    }
  }
};

// The kernel of `_op`, for every device.
struct FillAndWrite : Kernel {
  using Kernel::Kernel;

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet /*keys*/, Stack* stack) const {
    const auto first = stack->end() - std::ssize(op.schema().arguments());
    const std::vector<Tensor> sources = first->toTensorVector();
    size_t next = 0;
    const c10::OperatorHandle inner = other();
    map_written(inner.schema(), *stack, [&](ops::Label label, const Tensor& target) {
      TORCH_CHECK(next < sources.size(), op.schema().name(), ": ", label, " has no source");
      ops::fill_unless_same(target, sources[next++]);
      return target;
    });
    stack->erase(first);
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    inner.callBoxed(stack);
  }
};

template <class Functor>
torch::CppFunction boxed(const c10::FunctionSchema& other) {
  return torch::CppFunction::makeFromBoxedFunctor(std::make_unique<Functor>(
      c10::OperatorName("opkiln::" + other.name(), other.overload_name())));
}

}  // namespace

void define_traced_form(torch::Library& library, const char* schema_text) {
  std::string text = c10::str("_", schema_text);
  text.insert(text.find('(') + 1, "Tensor[] sources, ");
  const c10::FunctionSchema op = torch::schema(schema_text);
  const c10::FunctionSchema traced = torch::schema(text.c_str());
  const auto bind = [&](const c10::FunctionSchema& schema, c10::DispatchKey key,
                        torch::CppFunction&& function) {
    library.impl(c10::toString(schema.operator_name()).c_str(),
                 torch::dispatch(key, std::move(function)));
  };
  library.def(c10::FunctionSchema(traced), {at::Tag::pt2_compliant_tag});
  for (const auto key : {c10::DispatchKey::CPU, c10::DispatchKey::CUDA, c10::DispatchKey::Meta}) {
    bind(traced, key, boxed<FillAndWrite>(op));
  }
  bind(traced, c10::DispatchKey::Autograd, torch::autograd::autogradNotImplementedFallback());
  bind(op, c10::DispatchKey::CompositeImplicitAutograd, boxed<Decomposition>(traced));
}

}  // namespace opkiln::registration
