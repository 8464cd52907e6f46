// A head of q or k on its way in: the RMS norm, then rotary, both in float32.
#pragma once
#include "args.cuh"

constexpr bool TRANSFORMS = NORM || ROTARY_DIM > 0;

DEVICE constexpr int power_of_two_from(int least) {
  return least > 1 ? 2 * power_of_two_from((least + 1) / 2) : 1;
}

// So many neighbouring threads hold a head, each a chunk of 8 elements. Some at the end hold none.
constexpr u32 HEAD_LANES = power_of_two_from((LATENT ? POOL_DIM : DIM) / 8);
static_assert(!TRANSFORMS || (HEAD_LANES <= 32 && !LATENT));

DEVICE u32 head_chunk() { return u32(thread_index()) % HEAD_LANES; }

DEVICE float element_of(u32 pair, int index) {
  const u32 element = index ? pair >> 16 : pair & 0xffff;
  return BF16 ? float_of(element << 16) : half_to_float(element);
}

// This thread's chunk of q's or k's.
class NormWeights {
 public:
  DEVICE void start(const float* weights, bool wanted) {
#pragma unroll
    for (int i = 0; i < (NORM ? 2 : 0); ++i)
      halves[i].start(weights + head_chunk() * 8 + 4 * i, wanted && head_chunk() < POOL_DIM / 8);
  }
  DEVICE float operator[](int index) const { return float_of(halves[index / 4][index % 4]); }

 private:
  Pending<4> halves[2];
};

class HeadChunk {
 public:
  // Starts all reads, and waits for none. A chunk that does not exist is zeros.
  DEVICE void start(const Args& args, const char* head, int token, bool exists, bool rotates) {
    const int chunk = head_chunk();
    elements.start(head + chunk * 16, exists && chunk < POOL_DIM / 8);
    const float* angles = args.angles + i64(token) * ROTARY_DIM;
#pragma unroll
    for (int run = 0; run < (ROTARY_DIM ? ANGLE_RUNS : 0); ++run) {
      const int dim = chunk * 8 + run * (8 / ANGLE_RUNS);
      const int pair = INTERLEAVED ? dim / 2 : dim < PAIRS ? dim : dim - PAIRS;
      const bool wanted = exists && rotates && dim < ROTARY_DIM;
      cosines[run].start(angles + pair, wanted);
      sines[run].start(angles + PAIRS + pair, wanted);
    }
  }

  DEVICE uint4 unchanged() const { return {elements[0], elements[1], elements[2], elements[3]}; }

  // The whole warp must call it.
  DEVICE uint4 transformed(const Args& args, const NormWeights& weights) const {
    float x[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) x[i] = element_of(elements[i / 2], i % 2);
    if constexpr (NORM) normalize(x, weights, args.epsilon);
    if constexpr (ROTARY_DIM > 0) rotate(x);
    return {pack(x[0], x[1]), pack(x[2], x[3]), pack(x[4], x[5]), pack(x[6], x[7])};
  }

 private:
  static constexpr int PAIRS = ROTARY_DIM / 2;
  // The angles that one aligned load gets. Their pairs' elements are all first or all second ones.
  static constexpr int ANGLE_RUN = PAIRS % 4 == 0 ? 4 : PAIRS % 2 == 0 ? 2 : 1;
  static constexpr int ANGLE_RUNS = (INTERLEAVED ? 4 : 8) / ANGLE_RUN;

  static DEVICE void normalize(float (&x)[8], const NormWeights& weights, float epsilon) {
    float squares = 0.f;
#pragma unroll
    for (int i = 0; i < 8; ++i) squares = fmaf(x[i], x[i], squares);
#pragma unroll
    for (int apart = HEAD_LANES / 2; apart; apart /= 2) squares += from_lane_xor(squares, apart);
    const float factor = fast_rsqrt(fmaf(squares, 1.f / HEAD_DIM, epsilon));
#pragma unroll
    for (int i = 0; i < 8; ++i) x[i] = x[i] * factor * weights[i];
  }

  // The other element of the pair of x[i], which is PAIRS dimensions ahead or behind.
  static DEVICE float partner(const float (&x)[8], int i, bool ahead) {
    const int lane = lane_index(), up = i + PAIRS, down = i - PAIRS;
    const auto from = [&](int element, int lanes) {
      return float_of(from_lane(bits_of(x[element & 7]), lane + lanes));
    };
    if (PAIRS % 4 == 0) return from(up, ahead ? up >> 3 : down >> 3);
    const float later = from(up, up >> 3), earlier = from(down, down >> 3);
    return ahead ? later : earlier;
  }

  DEVICE void rotate(float (&x)[8]) const {
    const int first_dim = head_chunk() * 8;
    float turned[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const bool is_first = INTERLEAVED ? i % 2 == 0 : first_dim + i < PAIRS;
      const float other = INTERLEAVED ? x[i ^ 1] : partner(x, i, is_first);
      const int angle = INTERLEAVED ? i / 2 : i;
      const float cosine = float_of(cosines[angle / ANGLE_RUN][angle % ANGLE_RUN]);
      const float sine = float_of(sines[angle / ANGLE_RUN][angle % ANGLE_RUN]);
      turned[i] = fmaf(is_first ? -other : other, sine, x[i] * cosine);
    }
#pragma unroll
    for (int i = 0; i < 8; ++i)
      if (ROTARY_DIM == 8 * HEAD_LANES || first_dim + i < ROTARY_DIM) x[i] = turned[i];
  }

  Pending<4> elements;
  Pending<ANGLE_RUN> cosines[ANGLE_RUNS], sines[ANGLE_RUNS];
};
