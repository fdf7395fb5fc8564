// One task of attention, in the vector instructions of one tier. A tile of keys or values is
// widened from its pages into the first-level cache, and there meets the task's rows, four at a
// time.

#include "kernels/attention/cpu/cpu_tier.h"

#include <c10/util/Float8_e4m3fn.h>

#include <cfloat>
#include <cmath>
#include <cstring>

#include "kernels/cpu/arithmetic.h"
#include "kernels/cpu/types.h"

namespace opkiln::kernels::attention {
namespace {

using Vector = at::vec::Vectorized<float>;

constexpr int kLanes = Vector::size();
constexpr int kKeys = 32;  // in a tile
constexpr int kRowsAtOnce = 4;
constexpr int kStep = 2 * kLanes;  // rows are padded with zeros to a multiple of this

using Float8 = c10::Float8_e4m3fn;

// Moved to a float16's places, the bits of a float8 are its value over this. Subnormals are too.
constexpr float kFloat8Shift = 256;

// Rows of float32, as close together as the head size allows.
template <int kRows>
class Tile {
 public:
  explicit Tile(const Params& p) : dim_(p.dim), pitch_(round_up(p.dim, kStep)) {}

  int pitch() const { return pitch_; }
  const float* operator[](int row) const { return values_ + row * pitch_; }

  template <class T>
  void widen(int row, const char* source) {
    const auto* stored = reinterpret_cast<const T*>(source);
    for (int i = 0; i < dim_; i += kStep) {
      float* into = values_ + row * pitch_ + i;
      const int count = min(kStep, dim_ - i);
      if constexpr (sizeof(T) == 4) {
        Vector::loadu(stored + i, min(count, kLanes)).store(into);
        (count > kLanes ? Vector::loadu(stored + i + kLanes, count - kLanes) : Vector(0))
            .store(into + kLanes);
      } else {
        const auto [low, high] =
            at::vec::convert_to_float<T>(at::vec::Vectorized<T>::loadu(stored + i, count));
        low.store(into);
        high.store(into + kLanes);
      }
    }
  }

  // Over kFloat8Shift.
  void widen_float8(int row, const char* source) {
    alignas(64) uint16_t halves[kMaxDims];
    for (int i = 0; i < dim_; ++i) {
      const uint16_t byte = static_cast<uint8_t>(source[i]);
      const uint16_t magnitude = byte & 0x7f;
      halves[i] = (byte & 0x80) << 8 | (magnitude == 0x7f ? 0x7e00 : magnitude << 7);
    }
    widen<c10::Half>(row, reinterpret_cast<const char*>(halves));
  }

  void clear(int row) { std::memset(values_ + row * pitch_, 0, pitch_ * sizeof(float)); }

 private:
  alignas(64) float values_[kRows * kMaxDims];
  int dim_;
  int pitch_;
};

using Scores = float[kKeys];

float sum_of(const Vector& vector) {
  return at::vec::vec_reduce_all<float>([](Vector a, Vector b) { return a + b; }, vector);
}

template <class T>
void widen_tile(Tile<kKeys>& tile, const Params& p, const Cache& cache, const Task& task,
                int first) {
  const Indices table = p.pages_of(task.sequence);
  const auto address = [&](int key) {
    return cache.at(table[key / p.page_size], key % p.page_size, task.rows.kv_head);
  };
  for (int i = 0, key = first; i < kKeys; ++i, ++key) {
    if (key + kKeys < task.keys.end) {  // The hardware cannot guess where the next page is.
      const char* later = address(key + kKeys);
      for (size_t byte = 0; byte < p.dim * sizeof(T); byte += 64)
        __builtin_prefetch(later + byte, 0, 2);
    }
    if (key >= task.keys.end) {
      tile.clear(i);
    } else if constexpr (std::is_same_v<T, Float8>) {
      tile.widen_float8(i, address(key));
    } else {
      tile.widen<T>(i, address(key));
    }
  }
}

template <int kRows>
void multiply_keys(Scores* scores, const float* queries, const Tile<kKeys>& keys) {
  constexpr int kKeysAtOnce = 8 / kRows;
  static_assert(kKeys % kKeysAtOnce == 0);
  for (int key = 0; key < kKeys; key += kKeysAtOnce) {
    Vector acc[kRows * kKeysAtOnce];
    for (Vector& sum : acc) sum = Vector(0);
    for (int i = 0; i < keys.pitch(); i += kLanes) {
#pragma GCC unroll 8
      for (int j = 0; j < kRows * kKeysAtOnce; ++j) {
        acc[j] = at::vec::fmadd(Vector::loadu(queries + j / kKeysAtOnce * keys.pitch() + i),
                                Vector::loadu(keys[key + j % kKeysAtOnce] + i), acc[j]);
      }
    }
#pragma GCC unroll 8
    for (int j = 0; j < kRows * kKeysAtOnce; ++j)
      scores[j / kKeysAtOnce][key + j % kKeysAtOnce] = sum_of(acc[j]);
  }
}

// Replaces a row's products by their probabilities, and returns the factor for its accumulators.
float weigh(Scores& scores, RowState& state, const Params& p, float scale, Range visible) {
  for (int i = 0; i < kKeys; i += kLanes) {
    Vector score = Vector::loadu(scores + i) * Vector(scale);
    if (p.softcap > 0) score = (score / Vector(p.softcap)).tanh() * Vector(p.softcap);
    score.store(scores + i);
  }
  for (int i = 0; i < min(visible.begin, kKeys); ++i) scores[i] = -INFINITY;
  for (int i = max(visible.end, 0); i < kKeys; ++i) scores[i] = -INFINITY;

  const auto larger = [](Vector a, Vector b) { return at::vec::clamp_min(a, b); };
  Vector new_max(state.row_max);
  for (int i = 0; i < kKeys; i += kLanes) new_max = larger(new_max, Vector::loadu(scores + i));
  const float row_max = at::vec::vec_reduce_all<float>(larger, new_max);
  Vector row_sum(0);
  for (int i = 0; i < kKeys; i += kLanes) {
    const Vector weights =
        math::Arithmetic<Vector>::exp(Vector::loadu(scores + i) - Vector(row_max));
    weights.store(scores + i);
    row_sum += weights;
  }
  const float rescale = row_max == state.row_max ? 1 : std::exp(state.row_max - row_max);
  state.row_max = row_max;
  state.row_sum = state.row_sum * rescale + sum_of(row_sum);
  return rescale;
}

template <int kRows>
void multiply_values(RowState* states, const float* rescales, const Scores* weights,
                     const Tile<kKeys>& values) {
  for (int i = 0; i < values.pitch(); i += kStep) {
    Vector acc[2 * kRows];
    for (Vector& sum : acc) sum = Vector(0);
    for (int key = 0; key < kKeys; ++key) {
#pragma GCC unroll 8
      for (int j = 0; j < 2 * kRows; ++j) {
        acc[j] = at::vec::fmadd(Vector(weights[j / 2][key]),
                                Vector::loadu(values[key] + i + j % 2 * kLanes), acc[j]);
      }
    }
#pragma GCC unroll 8
    for (int j = 0; j < 2 * kRows; ++j) {
      float* earlier = states[j / 2].acc + i + j % 2 * kLanes;
      at::vec::fmadd(Vector::loadu(earlier), Vector(rescales[j / 2]), acc[j]).store(earlier);
    }
  }
}

// Calls `body.operator()<rows>(first)` for groups that cover `count` rows.
template <class Body>
void for_each_group(int count, Body body) {
  int row = 0;
  for (; row + kRowsAtOnce <= count; row += kRowsAtOnce) body.template operator()<kRowsAtOnce>(row);
  // One row alone has too few accumulators to hide the latency of their additions.
  if (count - row == 3) body.template operator()<3>(row);
  if (count - row == 2) body.template operator()<2>(row);
  if (count - row == 1) body.template operator()<1>(row);
}

template <class T, class Stored>
__attribute__((flatten)) void attend(const Params& p, const Task& task, RowState* states) {
  constexpr bool kIsFloat8 = std::is_same_v<Stored, Float8>;
  const float scale = kIsFloat8 ? p.scale * p.k.scale(task.rows.kv_head) * kFloat8Shift : p.scale;
  Tile<kCpuRows> queries(p);
  Tile<kKeys> tile(p);
  alignas(64) Scores scores[kCpuRows];
  float rescales[kCpuRows];
  const int rows = task.rows.count;
  for (int row = 0; row < rows; ++row) {
    queries.widen<T>(row, task.rows.source(p, row));
    states[row].row_max = -FLT_MAX;  // finite, so that a masked score always gets weight 0
    states[row].row_sum = 0;
    std::memset(states[row].acc, 0, tile.pitch() * sizeof(float));
  }
  for (int first = task.keys.begin; first < task.keys.end; first += kKeys) {
    widen_tile<Stored>(tile, p, p.k, task, first);
    for_each_group(
        rows, [&]<int kRows>(int row) { multiply_keys<kRows>(scores + row, queries[row], tile); });
    for (int row = 0; row < rows; ++row) {
      const Range visible = task.keys_of(p, row);
      rescales[row] =
          weigh(scores[row], states[row], p, scale, {visible.begin - first, visible.end - first});
    }
    widen_tile<Stored>(tile, p, p.v, task, first);
    for_each_group(rows, [&]<int kRows>(int row) {
      multiply_values<kRows>(states + row, rescales + row, scores + row, tile);
    });
  }
  for (int row = 0; kIsFloat8 && row < rows; ++row) {
    const float factor = p.v.scale(task.rows.kv_head) * kFloat8Shift;
    for (int i = 0; i < p.dim; ++i) states[row].acc[i] *= factor;
  }
}

}  // namespace

template <>
void run_task<cpu::Tier::OPKILN_TIER>(const Params& p, const Task& task, RowState* states) {
  cpu::Floats::dispatch(p.dtype, [&]<class T>() {
    (!p.k.is_float8 ? attend<T, T> : attend<T, Float8>)(p, task, states);
  });
}

}  // namespace opkiln::kernels::attention
