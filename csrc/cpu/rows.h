// A side's patches as rows (see Side in stages.py), and the way back for their gradient.
#pragma once

#include "patches.h"
#include "product.h"

namespace ssg2::SSG2_VARIANT {

// Sums over a row, on the way to its statistics.
struct Moments {
  double sum, squares;

  void operator+=(const Moments& other) { sum += other.sum, squares += other.squares; }
};

template <class V, class T>
SSG2_INLINE V lift(V row_sum, T centre, int64_t elements) {
  return centre * (row_sum + centre * T(elements) / 2);
}

// Sums over the other side's patches of a patch's upstream gradient times fields of Tanimoto.
struct Adjoint {
  double value, hold, growth;

  void operator+=(const Adjoint& other) {
    value += other.value, hold += other.hold, growth += other.growth;
  }
};

// One side of one item of the batch. A call takes at most kMaxDepth elements, which start
// at a whole vector.
template <class T>
class Rows {
 public:
  using V = Vec<T>;
  static constexpr int64_t kBatch = PatchBatch::kMaxPatches;

  T *const squares, *const lifts;

  Rows(const Scores& scores, const Side& side, const Context& context, int64_t item)
      : squares(context.resolve<T>(side.squares) + item * side.patches),
        lifts(context.resolve<T>(side.lifts) + item * side.patches),
        scores_(scores),
        side_(side),
        tensor_(context.resolve<char>(side.tensor.data)),
        grad_(context.resolve<char>(side.grad.data)),
        first_patch_(item * side.patches) {}

  // Fills `rows`, padded with zeros to whole vectors, and the activation's slopes if they are
  // given.
  void load_rows(Range patches, Range elements, Matrix<T> rows, Matrix<T> slopes = {}) const {
    with_stored<T>(scores_.dtype, [&](auto stored) {
      for (int64_t row = 0; row < patches.count; row += kBatch) {
        load_batch<decltype(stored)>(patches.from(patches.first + row, kBatch), elements,
                                     rows.from(row, 0), slopes.from(row, 0));
      }
    });
  }

  // Fills `rows`, and adds to their moments.
  void measure(Range patches, Range elements, Matrix<T> rows, Moments* moments) const {
    load_rows(patches, elements, rows);
    for (int64_t row = 0; row < patches.count; ++row) {
      V sum{}, sum_of_squares{};
      for (int64_t i = 0; i < elements.count; i += kLanes<T>) {
        const V x = load(rows[row] + i);
        sum += x, sum_of_squares += x * x;
      }
      moments[row] += {sum_lanes(sum), sum_lanes(sum_of_squares)};
    }
  }

  // Packs the rows into the block that starts at `depth`, through a buffer for one batch of them,
  // and adds to their moments.
  void pack(Range patches, Range elements, Matrix<T> buffer, const Packed<T>& packed, int64_t depth,
            Moments* moments) const {
    for (int64_t first = 0; first < patches.count; first += kBatch) {
      const Range batch = patches.from(patches.first + first, kBatch);
      measure(batch, elements, buffer, moments + first);
      packed.put_rows(buffer, {first, batch.count}, {depth, elements.count});
    }
  }

  void store_statistics(int64_t patch, Moments moments) const {
    squares[patch] = T(moments.squares);
    lifts[patch] = T(lift(moments.sum, scores_.centre, element_count(side_.grid)));
  }

  // Completes the gradient from `pulled`, which is Σ pull · other_row, and writes it to its tensor.
  void store_gradient(Range patches, Range elements, Matrix<T> pulled, Matrix<T> rows,
                      Matrix<T> slopes, const Adjoint* adjoints) const {
    with_stored<T>(scores_.dtype, [&](auto stored) {
      for (int64_t row = 0; row < patches.count; row += kBatch) {
        store_batch<decltype(stored)>(patches.from(patches.first + row, kBatch), elements,
                                      pulled.from(row, 0), rows.from(row, 0), slopes.from(row, 0),
                                      adjoints + row);
      }
    });
  }

 private:
  const Scores& scores_;
  const Side& side_;
  char *const tensor_, *const grad_;
  const int64_t first_patch_;

  template <class Stored>
  PatchBatch locate(const Operand& operand, Range patches) const {
    return {
        side_.grid, operand.strides, sizeof(Stored), {first_patch_ + patches.first, patches.count}};
  }

  // Calls visit(patch, column, address) for each vector of the batch's elements, to read or to
  // write it. Vectors that are not whole in the tensor pass through a buffer, and overhang reads as
  // zero.
  template <class Stored, bool kRead, class Visitor>
  static SSG2_INLINE void for_each_vector(const PatchBatch& batch, char* tensor, Range elements,
                                          Visitor visit) {
    if (batch.runs_fill(kLanes<T>)) {
      const int64_t ahead = batch.ahead();
      return batch.for_each_stretch(
          elements, [=](int patch, Range columns, int64_t offset) SSG2_LAMBDA {
            for (int64_t i = 0; i < columns.count; i += kLanes<T>) {
              char* place = tensor + offset + i * sizeof(Stored);
              __builtin_prefetch(place + ahead, 0, 2);
              visit(patch, columns.first + i, reinterpret_cast<Stored*>(place));
            }
          });
    }
    alignas(kCacheLine) char buffer[kBatch * (kMaxDepth + kLanes<T>)*sizeof(Stored)];
    const int64_t row_bytes = Matrix<T>::stride_for(elements.count) * sizeof(Stored);
    if (kRead && batch.overhangs()) std::memset(buffer, 0, batch.size() * row_bytes);
    const auto copy = [&] {
      batch.side_by_side() ? batch.copy_across<kRead, Stored>(tensor, buffer, row_bytes, elements)
                           : batch.copy<kRead>(tensor, buffer, row_bytes, elements);
    };
    if (kRead) copy();
    for (int patch = 0, count = batch.size(); patch < count; ++patch) {
      Stored* row = reinterpret_cast<Stored*>(buffer + patch * row_bytes);
      for (int64_t i = 0; i < elements.count; i += kLanes<T>) visit(patch, i, row + i);
    }
    if (!kRead) copy();
  }

  template <class Stored>
  void load_batch(Range patches, Range elements, Matrix<T> rows, Matrix<T> slopes) const {
    const PatchBatch batch = locate<Stored>(side_.tensor, patches);
    const bool rounded = scores_.method == kBFloat16Pairs;
    const auto fill = [&](auto activate) SSG2_LAMBDA {
      const auto one = [=](int64_t patch, int64_t column, const Stored* source) SSG2_LAMBDA {
        V value = activate(load(source), patch, column);
        if constexpr (std::is_same_v<Stored, BFloat16>) {
          if (rounded) value = round_to_bfloat16(value);
        }
        store(rows[patch] + column, value);
      };
      for_each_vector<Stored, true>(batch, tensor_, elements, one);
    };
    const T offset = T(scores_.shift - scores_.centre);
    if (!scores_.activate) {
      fill([=](V x, int64_t, int64_t) SSG2_LAMBDA { return x; });
    } else if (!slopes.data) {
      fill([=](V x, int64_t, int64_t) SSG2_LAMBDA { return d2s(x).value + offset; });
    } else {
      fill([=](V x, int64_t patch, int64_t column) SSG2_LAMBDA {
        const ValueAndSlope<V> y = d2s(x);
        store(slopes[patch] + column, y.slope);
        return y.value + offset;
      });
    }
    if (const int64_t rest = elements.count % kLanes<T>) {
      for (int64_t patch = 0; patch < patches.count; ++patch) {
        T* last = rows[patch] + elements.count - rest;
        store(last, first_lanes(load(last), rest));
      }
    }
    if (batch.overhangs() && scores_.shift != 0) {
      batch.for_each_overhang(elements, [&](int patch, Range columns) {
        std::fill_n(rows[patch] + columns.first, columns.count, T(-scores_.centre));
      });
    }
  }

  template <class Stored>
  void store_batch(Range patches, Range elements, Matrix<T> pulled, Matrix<T> rows,
                   Matrix<T> slopes, const Adjoint* adjoints) const {
    T holds[kBatch], lifted[kBatch];
    for (int64_t patch = 0; patch < patches.count; ++patch) {
      holds[patch] = T(adjoints[patch].hold);
      lifted[patch] = T(adjoints[patch].growth * scores_.centre);
    }
    const bool activate = scores_.activate;
    const auto one = [=, &holds, &lifted](int64_t patch, int64_t column,
                                          Stored* target) SSG2_LAMBDA {
      const V gradient =
          load(pulled[patch] + column) - holds[patch] * load(rows[patch] + column) + lifted[patch];
      store(target, activate ? gradient * load(slopes[patch] + column) : gradient);
    };
    for_each_vector<Stored, false>(locate<Stored>(side_.grad, patches), grad_, elements, one);
  }
};

}  // namespace ssg2::SSG2_VARIANT
