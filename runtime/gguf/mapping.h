#pragma once

#include <ATen/core/Tensor.h>

#include <string>
#include <string_view>

namespace opkiln::runtime {

// A whole file as a private, writable mapping. Throws std::system_error if it cannot be opened.
class Mapping {
 public:
  explicit Mapping(const std::string& path);

  std::string_view bytes() const { return {data_.get(), size_}; }
  // A part of `bytes()` as uint8 [size]. It has a storage of its own, which keeps the mapping.
  at::Tensor tensor_of(std::string_view part) const;

 private:
  std::shared_ptr<char> data_;
  size_t size_ = 0;
};

}  // namespace opkiln::runtime
