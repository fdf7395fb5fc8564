#include "kernels/gguf/few_rows.cuh"
#include "kernels/gguf/launchers.h"
#include "kernels/math/gguf/formats.h"

namespace opkiln::kernels::gguf {

void launch_few_rows(const Product& product, const FewRowsPlan& plan, const Gpu& gpu,
                     Stream stream) {
  math::gguf::Formats::dispatch(product.weight.type, [&]<class Format>() {
    if constexpr (kIsQuantized<Format>) {
      cuda::Floats::dispatch(product.dtype, [&]<class T>() {
        launch_few_rows<Format, T>(product, plan, gpu, stream);
      });
    }
  });
}

}  // namespace opkiln::kernels::gguf
