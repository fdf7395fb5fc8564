#include <algorithm>
#include <array>

#include "kernels/gguf/formats/cpu_formats.h"
#include "kernels/gguf/gguf.h"

namespace opkiln::kernels::gguf {
namespace {

template <class Format>
constexpr Layout describe() {
  Layout layout{Format::kId, Format::kName, Format::kValues, Format::kBytes, kAlignment<Format>};
  if constexpr (!kIsQuantized<Format>) layout.dtype = Format::kDType;
  return layout;
}

template <class... Format>
constexpr auto describe_all(FormatList<Format...>) {
  return std::array{describe<Format>()...};
}

constexpr auto kLayouts = describe_all(CpuFormats());

}  // namespace

std::span<const Layout> layouts() { return kLayouts; }

bool has_cuda_kernels(int64_t id) { return Formats::has(id); }

const Layout& layout_of(int64_t id) {
  return *std::find_if(kLayouts.begin(), kLayouts.end(),
                       [id](const Layout& layout) { return layout.id == id; });
}

}  // namespace opkiln::kernels::gguf
