#include <algorithm>
#include <array>

#include "kernels/gguf/gguf.h"
#include "kernels/math/gguf/formats.h"

namespace opkiln::kernels::gguf {
namespace {

template <class Format>
constexpr Layout describe() {
  Layout layout{Format::kId, Format::kName, Format::kValues, Format::kBytes,
                math::gguf::kAlignment<Format>};
  if constexpr (!math::gguf::kIsQuantized<Format>) layout.dtype = Format::kDType;
  return layout;
}

template <class... Format>
constexpr auto describe_all(math::gguf::FormatList<Format...>) {
  return std::array{describe<Format>()...};
}

constexpr auto kLayouts = describe_all(math::gguf::Formats());

}  // namespace

std::span<const Layout> layouts() { return kLayouts; }

const Layout& layout_of(int64_t id) {
  return *std::find_if(kLayouts.begin(), kLayouts.end(),
                       [id](const Layout& layout) { return layout.id == id; });
}

}  // namespace opkiln::kernels::gguf
