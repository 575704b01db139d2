// One warp's attention over its 16 keys of each stage of a KV split. The softmax is that of sm90/forward/softmax.cuh,
// with a running max as lazy, but on scores that are already scaled: there are too few for that to cost anything.
//
// Under bf16 queries, FP8 values widen to fp16, so P must be fp16 too, although it needs bf16's range: a key with a
// small value may lead the others by any amount. P uses all of fp16's range, which is 18 nats below the largest score.
// A visit with a P outside it widens its values to bf16 instead, which takes four times as long.
//
// With DYNAMIC_SCALES, what multiplies a value is P times that value's scale, which may differ from the next by any
// amount. So the running max serves only the row's sum, and the products have a lazy running max of their own: the
// unit.
#pragma once
#include "smxx/decode/layout.cuh"
#include "attention/promotion.cuh"
#include "attention/softmax.cuh"

class Attention {
 public:
  // A score that raises the running max gets P = 2^SHIFT, and none gets more than 2^LIMIT.
  static constexpr bool NARROW_P = INPUT_FORMAT != Mma::FORMAT;
  static constexpr float SHIFT = NARROW_P ? 10 : p_exponent(INPUT_FORMAT, CACHE_FORMAT),
                         LIMIT = NARROW_P ? 15.9f : SHIFT + HEADROOM;

  // Likewise for the P in the sums, where the unit has the two above. The output then needs a bf16 cache's headroom.
  static constexpr float SUM_SHIFT = DYNAMIC_SCALES ? p_exponent(Format::bfloat16, Format::bfloat16) : SHIFT,
                         SUM_LIMIT = DYNAMIC_SCALES ? SUM_SHIFT + HEADROOM : LIMIT;

  static constexpr int FRAGMENT_SUMS = VALUE_DIM / 4 + 4;  // the output, and two rows' running maxima and sums
  using Outer = OuterSums<FRAGMENTS * FRAGMENT_SUMS>;

  DEVICE Attention(const Arguments& arguments, Shared& shared, const KvSplit& split, const Rows& rows, int first_row)
      : problem(arguments.problem), end_key(split.end_key), first_new(split.sequence.query_offset) {
    const Sequence& sequence = split.sequence;
    plain = problem.mask.full_keys<DRAFTS>(sequence, end_key);
    if (problem.score.nonlinear || problem.score.biased()) plain.make_all_partial(end_key);
    const float key_scale = problem.cache.keys.scale(split.index, rows.kv_head);
#pragma unroll
    for (int fragment = 0; fragment < FRAGMENTS; fragment++) {
      // A lane loads one row of queries, and learns about the two rows of its scores from the lanes that load those.
      // Rows past the last repeat it.
      const int row = first_row + 8 * fragment + lane_index() / 4;
      const Place place = rows.place(problem, min(row, rows.count - 1));
      const u16* query = STEP ? shared.query(max(min(row, rows.count - 1), 0)) : query_at(arguments, split, place);
      const Bias bias = problem.score.biased() ? problem.score.bias(split.index, place.head) : Bias{};
      const float scale = Mma::load_queries(queries[fragment], query, problem.head_dim) *
                          (key_scale * (problem.score.nonlinear ? problem.score.input_scale : problem.score.scale));
      u32 branch = 0;
      if (DRAFTS && rows.count > 0) {
        branch = problem.drafts.branch<4>(batch_index(split), sequence.first_query + place.token, place.token).tokens;
      }
#pragma unroll
      for (int side = 0; side < 2; side++) {
        const int owner = (lane_index() % 4 * 2 + side) * 4;
        states[fragment][side] = {{NO_MAX, 0},
                                  __shfl_sync(ALL_LANES, scale, owner),
                                  bias.of_lane(owner),
                                  sequence.query_offset + __shfl_sync(ALL_LANES, place.token, owner),
                                  DRAFTS ? __shfl_sync(ALL_LANES, branch, owner) : 0,
                                  NO_MAX};
      }
    }
  }

  // Takes and releases COUNT stages from `stage` on. In the first, the 16 rows at `row` hold the keys from `key` on.
  template <int COUNT>
  DEVICE void visit(Shared& shared, u32 stage, int row, int key) {
    float scores[COUNT][FRAGMENTS][4] = {};
#pragma unroll
    for (int buffer = 0; buffer < COUNT; buffer++) {
      Mma::score(scores[buffer], shared.stages[(stage + buffer) % STAGES].keys, row, queries);
    }
    // Rounded here, and not fused into the subtraction of a running max that is one of these very scores.
    for_each(scores, [](float& score, State& state, int) { score = __fmul_rn(score, state.scale); });
    if constexpr (DYNAMIC_SCALES) {
      for_each_scale<true>(scores, shared, stage, row,
                           [](float& score, float scale) { score = __fmul_rn(score, scale); });
    }
    if (__builtin_expect(plain.is_partial(key, (COUNT - 1) * STAGE_KEYS + UNIT_KEYS), false)) {
      adjust(scores, key);
    }

    if constexpr (DYNAMIC_SCALES) weigh_values(scores, shared, stage, row);

    float largest = -infinity();
    for_each(scores, [&](float& score, State& state, int) {
      const float exponent = score - state.reference();
      largest = fmaxf(largest, NARROW_P ? fabsf(exponent) : exponent);
    });
    if (__builtin_expect(__any_sync(ALL_LANES, largest > LIMIT), false)) {
      raise_reference(scores);
      if (NARROW_P && any_underflows(scores)) return accumulate<INPUT_FORMAT>(scores, shared, stage, row);
    }
    accumulate<Mma::FORMAT>(scores, shared, stage, row);
  }

  // Makes the output relative to the running max alone, as it is without DYNAMIC_SCALES. A segment ends with this.
  DEVICE void leave_units() {
#pragma unroll
    for (int fragment = 0; fragment < FRAGMENTS; fragment++) {
#pragma unroll
      for (int side = 0; side < 2; side++) {
        const float root = fast_exp2(0.5f * states[fragment][side].unit);  // its square may underflow
        states[fragment][side].unit = NO_MAX;
#pragma unroll
        for (auto& numbers : output[fragment]) {
          numbers[side] = numbers[side] * root * root, numbers[2 + side] = numbers[2 + side] * root * root;
        }
      }
    }
  }

  // Moves the output and the sums to `outer`, which then also holds their running maxima.
  DEVICE void promote(Outer& outer) {
#pragma unroll
    for (int fragment = 0; fragment < FRAGMENTS; fragment++) {
      SoftmaxState &first = states[fragment][0].softmax, &second = states[fragment][1].softmax;
      outer.store_rows(fragment * FRAGMENT_SUMS, {first.row_max, second.row_max}, {first.sum, second.sum});
      first.sum = second.sum = 0;
#pragma unroll
      for (int step = 0; step < VALUE_DIM / 16; step++) {
        outer.store(fragment * FRAGMENT_SUMS + 4 + 4 * step, output[fragment][step]);
#pragma unroll
        for (float& value : output[fragment][step]) value = 0;
      }
    }
  }

  // Adds back what `promote` moved.
  DEVICE void add_promoted(const Outer& outer) {
#pragma unroll
    for (int fragment = 0; fragment < FRAGMENTS; fragment++) {
      SoftmaxState &first = states[fragment][0].softmax, &second = states[fragment][1].softmax;
      const auto [first_max, second_max, first_sum, second_sum] = outer.load(fragment * FRAGMENT_SUMS);
      const float even = fast_exp2(first_max - first.row_max);
      const float odd = fast_exp2(second_max - second.row_max);
      first.sum = fmaf(first_sum, even, first.sum);
      second.sum = fmaf(second_sum, odd, second.sum);
#pragma unroll
      for (int step = 0; step < VALUE_DIM / 16; step++) {
        outer.add_to(output[fragment][step], fragment * FRAGMENT_SUMS + 4 + 4 * step, {even, odd, even, odd});
      }
    }
  }

  // The NaN reaches the output and the LSE through every merge.
  DEVICE void poison() {
#pragma unroll
    for (auto& sides : states) sides[0].softmax.sum = sides[1].softmax.sum = not_a_number();
  }

  DEVICE void store_fragment(int fragment, float (&outputs)[8][VALUE_DIM + 4], SoftmaxState (&softmaxes)[8]) const {
#pragma unroll
    for (int side = 0; side < 2; side++) {
      const int row = lane_index() % 4 * 2 + side;
      SoftmaxState softmax = states[fragment][side].softmax;
#pragma unroll
      for (int distance = 4; distance < 32; distance *= 2)
        softmax.sum += __shfl_xor_sync(ALL_LANES, softmax.sum, distance);
      if (lane_index() < 4) softmaxes[row] = softmax;
#pragma unroll
      for (int step = 0; step < VALUE_DIM / 16; step++) {
        Mma::store_columns(outputs[row] + 16 * step, output[fragment][step][side], output[fragment][step][2 + side]);
      }
    }
  }

 private:
  struct State {
    SoftmaxState softmax;  // the sum is this lane's part
    float scale;
    Bias bias;
    int position;
    u32 branch;  // with DRAFTS, of which there are too few here for more bits
    float unit;  // with DYNAMIC_SCALES; in base 2, counted from the running max

    // What the P that multiplies the values is relative to.
    DEVICE float& reference() { return DYNAMIC_SCALES ? unit : softmax.row_max; }
  };

  const Problem& problem;
  int end_key, first_new;
  FullRun plain;  // the keys whose scores need only their scale
  u32 queries[FRAGMENTS][HEAD_DIM / 16][2];
  float output[FRAGMENTS][VALUE_DIM / 16][4] = {};
  State states[FRAGMENTS][2];

  // Gives `function` each score, its row's state, and how far its key is from the first.
  template <int COUNT, class Function>
  DEVICE void for_each(float (&scores)[COUNT][FRAGMENTS][4], Function function) {
#pragma unroll
    for (int index = 0; index < COUNT * FRAGMENTS * 4; index++) {
      const int buffer = index / (FRAGMENTS * 4), fragment = index / 4 % FRAGMENTS;
      function(scores[buffer][fragment][index % 4], states[fragment][index % 2],
               buffer * STAGE_KEYS + lane_index() / 4 + index / 2 % 2 * 8);
    }
  }

  // Gives `function` each score, and the dynamic scale of its key or else of its value.
  template <bool KEYS, int COUNT, class Function>
  static DEVICE void for_each_scale(float (&scores)[COUNT][FRAGMENTS][4], Shared& shared, u32 stage, int row,
                                    Function function) {
#pragma unroll
    for (int index = 0; index < COUNT * 2; index++) {
      const KeyScales<STAGE_KEYS>& scales = shared.scales_of(stage + index / 2);
      const float scale = (KEYS ? scales.keys : scales.values)[row + lane_index() / 4 + index % 2 * 8];
#pragma unroll
      for (auto& own : scores[index / 2]) function(own[index % 2 * 2], scale), function(own[index % 2 * 2 + 1], scale);
    }
  }

  // Adds P to the sums, and turns S into the logarithm of P times the size of the value's scale.
  template <int COUNT>
  DEVICE void weigh_values(float (&scores)[COUNT][FRAGMENTS][4], Shared& shared, u32 stage, int row) {
    float largest = -infinity();
    for_each(scores, [&](float& score, State& state, int) { largest = fmaxf(largest, score - state.softmax.row_max); });
    if (__builtin_expect(__any_sync(ALL_LANES, largest > SUM_LIMIT), false)) {
#pragma unroll
      for (int index = 0; index < FRAGMENTS * 2; index++) {
        State& state = states[index / 2][index % 2];
        const float tile_max = row_maximum(scores, index / 2, index % 2);
        const float change = raise(state.softmax.row_max, tile_max, SUM_SHIFT, SUM_LIMIT);
        state.softmax.sum *= fast_exp2(change);
        state.unit = fmaxf(state.unit + change, NO_MAX);
      }
    }
    for_each(scores, [](float& score, State& state, int) {
      score -= state.softmax.row_max;
      state.softmax.sum += fast_exp2(score);
    });
    for_each_scale<false>(scores, shared, stage, row,
                          [](float& score, float scale) { score += __log2f(fabsf(scale)); });
  }

  // Whether any of the warp's exponents lies between -LIMIT and -128, below which P is 0 in any format, as for a masked
  // key. Negative floats order as their bits do, and the addition wraps the lowest: one instruction a score.
  template <int COUNT>
  DEVICE bool any_underflows(float (&scores)[COUNT][FRAGMENTS][4]) {
    const auto rank = [](float exponent) { return __float_as_uint(exponent) - __float_as_uint(-128.0f); };
    u32 lowest = 0;
    for_each(scores, [&](float& score, State& state, int) { lowest = max(lowest, rank(score - state.reference())); });
    return __any_sync(ALL_LANES, lowest > rank(-LIMIT));
  }

  // Turns S into P in this format, and adds P·V to the output.
  template <Format FORMAT, int COUNT>
  DEVICE void accumulate(float (&scores)[COUNT][FRAGMENTS][4], Shared& shared, u32 stage, int row) {
    for_each(scores, [](float& score, State& state, int) { score = fast_exp2(score - state.reference()); });
    if constexpr (DYNAMIC_SCALES) {
      for_each_scale<false>(scores, shared, stage, row, [](float& p, float scale) { p = copysignf(p, scale); });
    }
#pragma unroll
    for (int buffer = 0; buffer < COUNT; buffer++) {
      u32 p[FRAGMENTS][2];
#pragma unroll
      for (int fragment = 0; fragment < FRAGMENTS; fragment++) {
        const float (&own)[4] = scores[buffer][fragment];
        Mma::transpose<FORMAT>(p[fragment], own);
        if constexpr (DYNAMIC_SCALES) continue;
        states[fragment][0].softmax.sum += own[0] + own[2];
        states[fragment][1].softmax.sum += own[1] + own[3];
      }
      Mma::accumulate<FORMAT>(output, shared.stages[(stage + buffer) % STAGES].values, row, p);
    }
    // Here, ptxas moves these up to the last load.
#pragma unroll
    for (int buffer = 0; buffer < COUNT; buffer++) shared.pipeline.release(stage + buffer);
  }

  template <int COUNT>
  DEVICE void adjust(float (&scores)[COUNT][FRAGMENTS][4], int first_key) {
    if (problem.score.nonlinear) {
      for_each(scores,
               [&](float& score, State&, int) { score = __fmul_rn(Score::function(score), problem.score.scale); });
    }
    if (problem.score.biased()) {
      for_each(scores, [&](float& score, State& state, int ahead) {
        const int key = first_key + ahead;
        score = state.bias.add(
            score, DRAFTS ? Branch{state.branch}.distance_to(key - first_new) : state.position - first_key - ahead);
      });
    }
    for_each(scores, [&](float& score, State& state, int ahead) {
      const int key = first_key + ahead;
      if (DRAFTS ? problem.mask.hides({state.branch}, first_new, key, end_key)
                 : problem.mask.hides(state.position, key, end_key)) {
        score = -infinity();
      }
    });
  }

  template <int COUNT>
  static DEVICE float row_maximum(const float (&scores)[COUNT][FRAGMENTS][4], int fragment, int side) {
    float tile_max = -infinity();
#pragma unroll
    for (const auto& buffer : scores)
      tile_max = fmaxf(tile_max, fmaxf(buffer[fragment][side], buffer[fragment][2 + side]));
#pragma unroll
    for (int distance = 4; distance < 32; distance *= 2)
      tile_max = fmaxf(tile_max, __shfl_xor_sync(ALL_LANES, tile_max, distance));
    return tile_max;
  }

  // If `tile_max` lies more than `limit` above `row_max`, moves that to `shift` below it. Returns the old value less
  // the new.
  static DEVICE float raise(float& row_max, float tile_max, float shift, float limit) {
    // Rounded toward the score, so that even a huge one gets a P between 1 and 2^shift.
    const float raised = shift > 0 ? __fadd_ru(tile_max, -shift) : __fadd_rd(tile_max, -shift), old = row_max;
    row_max = tile_max - old > limit ? raised : old;
    return old - row_max;
  }

  template <int COUNT>
  DEVICE void raise_reference(const float (&scores)[COUNT][FRAGMENTS][4]) {
#pragma unroll
    for (int fragment = 0; fragment < FRAGMENTS; fragment++) {
#pragma unroll
      for (int side = 0; side < 2; side++) {
        State& state = states[fragment][side];
        const float tile_max = row_maximum(scores, fragment, side);
        const float change = raise(state.reference(), tile_max, SHIFT, LIMIT), correction = fast_exp2(change);
        if constexpr (!DYNAMIC_SCALES) {  // one of the row's lanes takes the excess off its part of the sum
          const float excess = excess_of_p<int(SHIFT)>(tile_max - state.reference());
          state.softmax.sum = fmaf(state.softmax.sum, correction, change != 0 && lane_index() < 4 ? -excess : 0);
        }
#pragma unroll
        for (auto& numbers : output[fragment]) numbers[side] *= correction, numbers[2 + side] *= correction;
      }
    }
  }
};
