#include "runtime/gguf/mapping.h"

#include <ATen/ops/from_blob.h>
#include <c10/util/ScopeExit.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <system_error>

namespace opkiln::runtime {

Mapping::Mapping(const std::string& path) {
  const auto check = [&](bool is_done, int code = 0) {
    if (!is_done) throw std::system_error(code != 0 ? code : errno, std::generic_category(), path);
  };
  const int file = open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  check(file >= 0);
  const auto closing = c10::make_scope_exit([&] { close(file); });
  struct stat status {};
  check(fstat(file, &status) == 0);
  check(S_ISREG(status.st_mode), S_ISDIR(status.st_mode) ? EISDIR : ESPIPE);
  size_ = status.st_size;
  if (size_ == 0) return;
  // Without MAP_NORESERVE, a writable mapping larger than the machine's memory is refused.
  void* data = mmap(nullptr, size_, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_NORESERVE, file, 0);
  check(data != MAP_FAILED);  // NOLINT(performance-no-int-to-ptr)
  data_.reset(static_cast<char*>(data), [size = size_](char* start) { munmap(start, size); });
}

at::Tensor Mapping::tensor_of(std::string_view part) const {
  return at::from_blob(
      const_cast<char*>(part.data()), {std::ssize(part)}, [kept = data_](void* /*data*/) {},
      at::dtype(at::kByte));
}

}  // namespace opkiln::runtime
