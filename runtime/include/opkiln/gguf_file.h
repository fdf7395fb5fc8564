// A GGUF file, mapped into memory.
#pragma once

#include <ATen/core/Tensor.h>
#include <opkiln/gguf_header.h>

#include <memory>

namespace opkiln::gguf {

// Copies share one private mapping, which is read as it is used and never changes the file.
class OPKILN_API File {
 public:
  // A model in parts opens by its first file. A later part opens by itself.
  explicit File(const std::string& path);

  const std::string& path() const { return header().name(); }
  // Of the first part.
  const Header& header() const;

  // Of all parts, in order.
  const std::vector<const TensorInfo*>& tensors() const;
  bool contains(std::string_view name) const;
  const TensorInfo& tensor(std::string_view name) const;

  // The bytes as uint8 [..., bytes_per_row] on the CPU, for the operators. They keep the mapping.
  at::Tensor packed(std::string_view name) const;
  // The values, as float32 on the CPU.
  at::Tensor dense(std::string_view name) const;

 private:
  struct Parts;
  std::shared_ptr<const Parts> parts_;
};

}  // namespace opkiln::gguf
