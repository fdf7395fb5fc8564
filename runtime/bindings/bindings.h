// The runtime as `torch.classes.opkiln`, for the Python package alone. torch releases the
// interpreter's lock while a method runs.
#pragma once

#include <torch/custom_class.h>
#include <torch/library.h>

#include <system_error>

#include "runtime/models/network.h"

namespace opkiln::runtime {

template <class T>
struct Bound : torch::CustomClassHolder {
  explicit Bound(T value) : value(std::move(value)) {}
  T value;
};

template <class T>
using Handle = c10::intrusive_ptr<Bound<T>>;

template <class T>
Handle<T> bound(T value) {
  return c10::make_intrusive<Bound<T>>(std::move(value));
}

using SharedNetwork = std::shared_ptr<const Network>;
using SharedVocabulary = std::shared_ptr<const llm::Vocabulary>;

// Python gets a ValueError for whatever is wrong with a file.
template <class Body>
auto reading(const Body& body) {
  try {
    return body();
  } catch (const gguf::Error& error) {
    C10_THROW_ERROR(ValueError, error.what());
  } catch (const std::system_error& error) {
    C10_THROW_ERROR(ValueError, gguf::Error(error.what()).what());
  }
}

// In this order, since each takes the classes of those before it.
void bind_files(torch::Library& library);
void bind_engine(torch::Library& library);
void define_decoder(torch::Library& library);

}  // namespace opkiln::runtime
