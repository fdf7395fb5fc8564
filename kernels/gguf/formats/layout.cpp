#include <algorithm>
#include <array>

#include "kernels/gguf/formats/formats.h"
#include "kernels/gguf/gguf.h"

namespace opkiln::kernels::gguf {
namespace {

template <class Format>
constexpr Layout describe() {
  Layout layout{Format::kId,
                Format::kName,
                Format::kValues,
                Format::kBytes,
                kAlignment<Format>,
                kCodebookBytes<Format>,
                HasCodebook<Format> || HasLevels<Format>};
  if constexpr (HasDType<Format>) layout.dtype = Format::kDType;
  return layout;
}

template <class... Format>
constexpr auto describe_all(FormatList<Format...>) {
  return std::array{describe<Format>()...};
}

constexpr auto kLayouts = describe_all(Formats());

}  // namespace

std::span<const Layout> layouts() { return kLayouts; }

const Layout& layout_of(int64_t id) {
  return *std::find_if(kLayouts.begin(), kLayouts.end(),
                       [id](const Layout& layout) { return layout.id == id; });
}

}  // namespace opkiln::kernels::gguf
