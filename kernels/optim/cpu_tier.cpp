#include <vector>

#include "kernels/cpu/parallel.h"
#include "kernels/cpu/types.h"
#include "kernels/cpu/vectors.h"
#include "kernels/optim/update.h"

namespace opkiln::kernels::optim {
namespace {

constexpr int64_t kPiece = 4096;

struct Piece {
  const Slot* slot;
  int64_t begin;
};

template <class T, class Moment, bool kIsStochastic>
__attribute__((flatten)) void update_piece(const Params& params, Constants<Compute<T>> constants,
                                           const Slot slot, int64_t begin) {
  using V = cpu::Vector<T>;
  constexpr int kLanes = V::size();
  const Update update(constants, params.numbers, slot);
  if (!update.is_due()) return;

  const auto store = [&]<class Stored>(void* to, V values, Noise::Array array, int64_t i,
                                       int count) {
    if constexpr (kIsStochastic && std::is_same_v<Stored, c10::BFloat16>) {
      float lanes[kLanes];
      values.store(lanes);
      for (int first = 0; first < kLanes; first += Noise::kSize) {
        const Noise noise(params.settings.seed, update.step(), slot.stream, array, i + first);
        for (int lane = first; lane < min(first + Noise::kSize, kLanes); ++lane) {
          lanes[lane] = noise.round(lanes[lane], static_cast<int>((i + lane) % Noise::kSize));
        }
      }
      values = V::loadu(lanes);
    }
    cpu::store(static_cast<Stored*>(to) + i, values, count);
  };
  const auto take = [&](int64_t i, int count) {
    V p = cpu::load(static_cast<const T*>(slot.params) + i, count);
    V m = cpu::load(static_cast<const Moment*>(slot.m) + i, count);
    V v = cpu::load(static_cast<const Moment*>(slot.v) + i, count);
    update.apply(p, cpu::load(static_cast<const T*>(slot.grads) + i, count), m, v);
    store.template operator()<T>(slot.params, p, Noise::kParams, i, count);
    store.template operator()<Moment>(slot.m, m, Noise::kM, i, count);
    store.template operator()<Moment>(slot.v, v, Noise::kV, i, count);
  };
  const int64_t end = min(begin + kPiece, slot.count);
#pragma GCC unroll 2
  for (; begin + kLanes <= end; begin += kLanes) take(begin, kLanes);
  if (begin < end) take(begin, static_cast<int>(end - begin));
}

}  // namespace

template <>
void run_tier<cpu::Tier::OPKILN_TIER>(const Params& params) {
  std::vector<Piece> pieces;
  for (const Slot& slot : params.slots) {
    for (int64_t begin = 0; begin < slot.count; begin += kPiece) pieces.push_back({&slot, begin});
  }
  dispatch_types<cpu::Floats>(params, [&]<class T, class Moment>() {
    const Constants<Compute<T>> constants(params.settings);
    const auto update = params.settings.rounds_stochastically
                            ? update_piece<T, Moment, std::is_same_v<T, c10::BFloat16>>
                            : update_piece<T, Moment, false>;
    cpu::parallel_for(std::ssize(pieces), kPiece, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) {
        update(params, constants, *pieces[i].slot, pieces[i].begin);
      }
    });
  });
}

}  // namespace opkiln::kernels::optim
