// One warp's running attention over its rows: scores, masks, online softmax and the weighted sum.
#pragma once
#include "tiles.cuh"

// The maximum of no scores. It is finite, so that a part that saw nothing weighs 0 and not NaN.
constexpr float NO_MAXIMUM = -1e30f;

// The reference point of a row's exponentials follows its maximum only once that is 2^8 ahead.
// Weights up to 256 fit float16 with the same relative error, and most tiles then skip the rescale.
constexpr float MAXIMUM_LAG = 8.f;

template <class S>
struct RunningAttention {
  static constexpr int KEY_TILES = S::WARP_KEYS / 8;

  float output[S::ROW_TILES][WARP_DIM / 8][4] = {};
  float scores[S::ROW_TILES][KEY_TILES][4];
  float maximum[S::ROW_TILES][2];   // in base 2, equal in the four lanes of a row
  float sum[S::ROW_TILES][2] = {};  // of this lane's keys only

  DEVICE RunningAttention() {
    each_row([&](int tile, int half) { maximum[tile][half] = NO_MAXIMUM; });
  }

  template <class Visit>
  static DEVICE void each_row(Visit visit) {
#pragma unroll
    for (int i = 0; i < 2 * S::ROW_TILES; ++i) visit(i / 2, i % 2);
  }

  // Visits this lane's scores in a row, with each key's distance from the lane's first key.
  template <class Visit>
  DEVICE void each_score(int tile, int half, Visit visit) {
#pragma unroll
    for (int i = 0; i < 2 * KEY_TILES; ++i)
      visit(scores[tile][i / 2][2 * half + i % 2], i / 2 * 8 + i % 2);
  }

  DEVICE void score(u32 queries, u32 keys) {
    each_row([&](int tile, int half) { each_score(tile, half, [](float& s, int) { s = 0.f; }); });
#pragma unroll
    for (int step = 0; step < DIM / 16; ++step) {
      u32 a[S::ROW_TILES][4];
#pragma unroll
      for (int tile = 0; tile < S::ROW_TILES; ++tile)
        load_query_fragment(a[tile], queries + tile * 16 * QueryLayout::ROW_BYTES, step);
#pragma unroll
      for (int n = 0; n < KEY_TILES; n += 2) {
        u32 b[2][2];
        load_key_fragments(b, keys + n * 8 * KeyLayout::ROW_BYTES, step);
#pragma unroll
        for (int tile = 0; tile < S::ROW_TILES; ++tile) {
          mma(scores[tile][n], a[tile], b[0]);
          mma(scores[tile][n + 1], a[tile], b[1]);
        }
      }
    }
  }

  // Applies softcap and ALiBi. Returns the factor that still takes the scores to base 2: without
  // either, it costs nothing, as it joins the subtraction of the maximum.
  DEVICE float transform(const Args& args, int lane_key) {
    const float scale = args.scale * args.key_scale * (WIDENED_UNIT * LOG2E);
    if constexpr (!SOFTCAP && !ALIBI) return scale;
    const float cap = args.softcap * LOG2E;
    const float twice_inner = 2.f * scale * fast_reciprocal(args.softcap);
    each_row([&](int tile, int half) {
      const Row& row = bookkeeping().rows[S::row(tile, half)];
      const float slope = row.slope, ahead = lane_key - row.position;
      each_score(tile, half, [&](float& s, int key) {
        // tanh.approx is good to 2^-11, which a cap of 50 would turn into 2% of a weight.
        s = SOFTCAP ? cap - 2.f * cap * fast_reciprocal(1.f + fast_exp2(s * twice_inner))
                    : s * scale;
        if (ALIBI) s += slope * (ahead + key);
      });
    });
    return 1.f;
  }

  DEVICE void mask(const Args& args, const Item& item, int lane_key) {
    each_row([&](int tile, int half) {
      const int position = bookkeeping().rows[S::row(tile, half)].position;
      const int last = min(position, item.key_end - 1) - lane_key;
      const int first = first_seen(args, item, position) - lane_key;
      each_score(tile, half, [&](float& s, int key) {
        if (key > last || key < first) s = float_of(0xff800000);
      });
    });
  }

  // Turns the scores into weights.
  DEVICE void exponentiate(float factor) {
    float peak[S::ROW_TILES][2];
    bool behind = false;
    each_row([&](int tile, int half) {
      float top = scores[tile][0][2 * half];
      each_score(tile, half, [&](float& s, int) { top = fmaxf(top, s); });
      peak[tile][half] = top * factor;
      behind |= peak[tile][half] > maximum[tile][half] + MAXIMUM_LAG;
    });
    if (any_lane(behind))
      each_row([&](int tile, int half) { catch_up(tile, half, peak[tile][half]); });
    each_row([&](int tile, int half) {
      each_score(tile, half, [&](float& s, int) {
        s = fast_exp2(fmaf(s, factor, -maximum[tile][half]));
        sum[tile][half] += s;
      });
    });
  }

  DEVICE void catch_up(int tile, int half, float peak) {
    peak = fmaxf(peak, from_lane_xor(peak, 1));
    peak = fmaxf(peak, from_lane_xor(peak, 2));
    peak = fmaxf(peak, maximum[tile][half]);
    const float shrink = fast_exp2(maximum[tile][half] - peak);
    maximum[tile][half] = peak;
    sum[tile][half] *= shrink;
#pragma unroll
    for (int n = 0; n < WARP_DIM / 8; ++n) {
      output[tile][n][2 * half] *= shrink;
      output[tile][n][2 * half + 1] *= shrink;
    }
  }

  DEVICE void accumulate(u32 values) {
#pragma unroll
    for (int n = 0; n < KEY_TILES; n += 2) {
      // Two accumulator tiles side by side have the layout of one left operand.
      u32 a[S::ROW_TILES][4];
      each_row([&](int tile, int half) {
        a[tile][half] = pack(scores[tile][n][2 * half], scores[tile][n][2 * half + 1]);
        a[tile][2 + half] = pack(scores[tile][n + 1][2 * half], scores[tile][n + 1][2 * half + 1]);
      });
#pragma unroll
      for (int step = 0; step < WARP_DIM / 16; ++step) {
        u32 b[2][2];
        load_value_fragments(b, values + n * 8 * KeyLayout::ROW_BYTES, step);
#pragma unroll
        for (int tile = 0; tile < S::ROW_TILES; ++tile) {
          mma(output[tile][2 * step], a[tile], b[0]);
          mma(output[tile][2 * step + 1], a[tile], b[1]);
        }
      }
    }
  }

  // Writes `[S::PARTS, S::ROWS, PARTIAL_FLOATS]`, as far as there are rows.
  DEVICE void store(float* partials, int rows) {
    if (S::SPLITS_KEYS) partials += team_index() * S::ROWS * PARTIAL_FLOATS;
    const int quad_lane = lane_index() % 4;
    each_row([&](int tile, int half) {
      float total = sum[tile][half];
      total += from_lane_xor(total, 1);
      total += from_lane_xor(total, 2);
      if (S::row(tile, half) >= rows) return;
      float* row = partials + S::row(tile, half) * PARTIAL_FLOATS;
      if (quad_lane == 0 && index_in_team() == 0)
        *reinterpret_cast<float2*>(row + DIM) = {maximum[tile][half], total};
#pragma unroll
      for (int step = 0; step < WARP_DIM / 16; ++step) {
        const float* a = output[tile][2 * step] + 2 * half;
        const float* b = output[tile][2 * step + 1] + 2 * half;
        float2* pairs = reinterpret_cast<float2*>(row + 16 * (TEAM_WARPS * step + index_in_team()));
        if constexpr (FP8) {
          pairs[2 * quad_lane] = {a[0], b[0]};
          pairs[2 * quad_lane + 1] = {a[1], b[1]};
        } else {
          pairs[quad_lane] = {a[0], a[1]};
          pairs[4 + quad_lane] = {b[0], b[1]};
        }
      }
    });
  }
};
