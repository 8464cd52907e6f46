// Sampling with no sort. `base.py` has the method, and `reference.py` gives the same tokens.
//
// An id has three digits in base `args.base`, and a *group* is the tokens that differ only in the
// last. `summarize` reads the logits once, on the whole GPU, for each group's peak and sum. Then one
// block of `draw` for each row reads again only the groups whose peaks can matter.
//
// Compile-time setting: PER_LANE, the base over TEAM, rounded up.
using u32 = unsigned;
using u64 = unsigned long long;

constexpr int THREADS = 512, WARPS = THREADS / 32;
constexpr int TEAM = 8, TEAMS = THREADS / TEAM;  // A team of lanes reads a group.
constexpr int DIGIT_BITS = 10, BINS = 1 << DIGIT_BITS;  // A weight, being at most 1, has 30 bits.
constexpr int OWN_BINS = BINS / THREADS;
constexpr float GREEDY_BELOW = 1e-5f, LOG2E = 1.4426950408889634f, LEAST_WEIGHT = 0x1p-126f;
constexpr int NOT_A_NUMBER = -1;

struct Settings {
  float temperature, top_p, min_p, presence, frequency, repetition;
  int top_k, prompt_length;
  u64 key;
};

// `kernel.py` mirrors this. Nothing here changes between the steps that one CUDA graph replays.
struct Args {
  int* history;              // [entries, longest]
  const Settings* settings;  // [entries]
  float* peaks;              // [rows, groups]: the largest score, and in `draw` its weight
  float* sums;               // [rows, groups]: of the weights, over the peak's until `draw`
  int* lists;                // [rows, groups]
  int* results;              // [rows]
  int* input_ids;            // [tokens]
  const int* positions;      // [tokens]
  const int* token_entries;  // [tokens], or -1 to leave a token's id alone
  float* logits;             // [rows, vocab]. Masks and penalties change them in place.
  const int* logit_rows;     // [rows]: the token that each row follows
  const int* row_entries;    // [rows], or -1 to skip a row
  const unsigned char* allowed;  // [rows, ceil(vocab / 8)], or null
  int tokens, longest, vocab, base, groups;
};

#define DEVICE __device__ __forceinline__
#define KERNEL extern "C" __global__ void __launch_bounds__(THREADS, 2)

DEVICE float infinity() { return __uint_as_float(0x7f800000); }

template <int LANES>
DEVICE float lanes_sum(float value) {
  for (int mask = LANES / 2; mask; mask /= 2) value += __shfl_xor_sync(~0u, value, mask);
  return value;
}

DEVICE u64 mix(u64 value) {
  value += 0x9E3779B97F4A7C15ull;
  value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9ull;
  value = (value ^ value >> 27) * 0x94D049BB133111EBull;
  return value ^ value >> 31;
}

// What a lane reads of a group: every TEAM-th token. Past its end the scores are -inf.
DEVICE int token_of(const Args& args, int group, int i) {
  const int digit = i * TEAM + threadIdx.x % TEAM, token = group * args.base + digit;
  return digit < args.base && token < args.vocab ? token : -1;
}
DEVICE void read_group(const Args& args, const float* logits, int group, float (&scores)[PER_LANE]) {
#pragma unroll
  for (int i = 0; i < PER_LANE; ++i) {
    const int token = token_of(args, group, i);
    scores[i] = token < 0 ? -infinity() : logits[token];
  }
}

KERNEL feed(const Args args) {
  const int token = blockIdx.x * THREADS + threadIdx.x;
  if (token >= args.tokens) return;
  const int entry = args.token_entries[token];
  if (entry >= 0) args.input_ids[token] = args.history[u64(entry) * args.longest + args.positions[token]];
}

// A block for each TEAMS groups of each row.
KERNEL summarize(const Args args) {
  const u64 row = blockIdx.y;
  const int entry = args.row_entries[row];
  if (entry < 0) return;
  const int group = blockIdx.x * TEAMS + threadIdx.x / TEAM;
  float* logits = args.logits + row * args.vocab;
  float scores[PER_LANE];
  read_group(args, logits, group, scores);

  const Settings own = args.settings[entry];
  const bool penalized = own.presence != 0 || own.frequency != 0 || own.repetition != 1;
  // For each of the block's tokens: twice how often it was generated, plus 1 if the prompt has it.
  __shared__ u32 seen[TEAMS * TEAM * PER_LANE];
  const int first = blockIdx.x * TEAMS * args.base, count = TEAMS * args.base;
  if (penalized) {
    for (int i = threadIdx.x; i < count; i += THREADS) seen[i] = 0;
    __syncthreads();
    const int* history = args.history + u64(entry) * args.longest;
    const int length = args.positions[args.logit_rows[row]] + 1;
    for (int i = threadIdx.x; i < length; i += THREADS) {
      const int at = history[i] - first;  // An embedding's id is negative.
      if (at < 0 || at >= count) continue;
      if (i < own.prompt_length) atomicOr(seen + at, 1u);
      else atomicAdd(seen + at, 2u);
    }
    __syncthreads();
  }

  float peak = -infinity();
#pragma unroll
  for (int i = 0; i < PER_LANE; ++i) {
    const int token = token_of(args, group, i);
    if (token < 0) continue;
    float& score = scores[i];
    if (args.allowed && !(args.allowed[row * ((args.vocab + 7) / 8) + token / 8] >> token % 8 & 1)) {
      logits[token] = score = -infinity();
    } else if (const u32 times = penalized ? seen[token - first] : 0) {
      score = score > 0 ? score / own.repetition : score * own.repetition;
      if (times > 1) score = score - own.frequency * (times / 2) - own.presence;
      logits[token] = score;
    }
    peak = score == score ? fmaxf(peak, score) : infinity();
  }
  for (int mask = TEAM / 2; mask; mask /= 2) peak = fmaxf(peak, __shfl_xor_sync(~0u, peak, mask));

  float sum = 0;
  if (own.temperature >= GREEDY_BELOW) {
    const float scale = LOG2E / own.temperature;
#pragma unroll
    for (int i = 0; i < PER_LANE; ++i) sum += exp2f((scores[i] - peak) * scale);
    sum = lanes_sum<TEAM>(sum);
  }
  if (group < args.groups && threadIdx.x % TEAM == 0) {
    args.peaks[row * args.groups + group] = peak;
    args.sums[row * args.groups + group] = peak > -infinity() ? sum : 0;
  }
}

struct Best {
  float value;
  int index;
};

// Every thread of the block calls each method, and gets the same result. Each ends with a barrier.
struct Row {
  struct Shared {
    float values[WARPS];
    int indices[WARPS];
    // Integers, so that the order of the additions cannot change a seed's tokens. Beside a bin's
    // count are the sums of its weights' two lower digits, which give its mass.
    u32 counts[BINS], middles[BINS], lows[BINS];
    int found, listed;
    float above;
  };

  const Args& args;
  Shared& shared;
  const float* logits;
  float *peaks, *sums;
  int* list;  // of the groups that have weights over the floor
  int listed;
  float peak, scale;

  DEVICE float weight(float score) const { return exp2f((score - peak) * scale); }

  // The first of the largest `value(i)`.
  template <class Value>
  DEVICE Best best_of(int count, Value value) const {
    Best best{-infinity(), count};
    const auto take = [&](float other, int index) {
      if (other > best.value || (other == best.value && index < best.index)) best = {other, index};
    };
    for (int i = threadIdx.x; i < count; i += THREADS) take(value(i), i);
    for (int mask = 16; mask; mask /= 2)
      take(__shfl_xor_sync(~0u, best.value, mask), __shfl_xor_sync(~0u, best.index, mask));
    if (threadIdx.x % 32 == 0)
      shared.values[threadIdx.x / 32] = best.value, shared.indices[threadIdx.x / 32] = best.index;
    __syncthreads();
    for (int warp = 0; warp < WARPS; ++warp) take(shared.values[warp], shared.indices[warp]);
    __syncthreads();
    return best;
  }

  // The sum of the values of the threads before this one, and of all.
  DEVICE float sum_before(float value, float& all) const {
    float before = 0;
    for (int mask = 1; mask < 32; mask *= 2) {
      const float other = __shfl_xor_sync(~0u, value, mask);
      if (threadIdx.x & mask) before += other;
      value += other;
    }
    if (threadIdx.x % 32 == 0) shared.values[threadIdx.x / 32] = value;
    __syncthreads();
    all = 0;
    for (int warp = 0; warp < WARPS; ++warp) {
      if (warp == int(threadIdx.x / 32)) before += all;
      all += shared.values[warp];
    }
    __syncthreads();
    return before;
  }

  DEVICE float mass() const {
    float own = 0, all;
    for (int group = threadIdx.x; group < args.groups; group += THREADS) own += sums[group];
    sum_before(own, all);
    return all;
  }

  // Lists the groups that reach `floor`. The others' sums become 0.
  DEVICE void narrow(float floor) {
    if (threadIdx.x == 0) shared.listed = 0;
    __syncthreads();
    for (int group = threadIdx.x; group < args.groups; group += THREADS) {
      if (peaks[group] >= floor) list[atomicAdd(&shared.listed, 1)] = group;
      else sums[group] = 0;
    }
    __syncthreads();
    listed = shared.listed;
    __syncthreads();
  }

  // Makes each listed group's sum that of its weights from `floor` up.
  DEVICE void sum_from(float floor) const {
    for (int first = 0; first < listed; first += TEAMS) {
      const int at = first + threadIdx.x / TEAM, group = at < listed ? list[at] : args.groups;
      float scores[PER_LANE], sum = 0;
      read_group(args, logits, group, scores);
#pragma unroll
      for (int i = 0; i < PER_LANE; ++i) sum += weight(scores[i]) >= floor ? weight(scores[i]) : 0;
      sum = lanes_sum<TEAM>(sum);
      if (at < listed && threadIdx.x % TEAM == 0) sums[group] = sum;
    }
    __syncthreads();
  }

  // A radix selection: the weight at which the count or mass of those that `each` visits, from the
  // top down, reaches `wanted`. Only its first `digits` are found, and the others are 0.
  template <bool BY_MASS, class Each>
  DEVICE float select(float wanted, int digits, Each each) const {
    u32 prefix = 0;
    for (int shift = 2 * DIGIT_BITS; digits--; shift -= DIGIT_BITS) {
      for (int bin = threadIdx.x; bin < BINS; bin += THREADS)
        shared.counts[bin] = shared.middles[bin] = shared.lows[bin] = 0;
      if (threadIdx.x == 0) shared.found = 0;
      __syncthreads();
      each([&](float weight) {
        const u32 bits = __float_as_uint(weight), rest = bits & ((1u << shift) - 1);
        if ((bits ^ prefix) >> (shift + DIGIT_BITS)) return;
        const u32 bin = (bits >> shift) % BINS;
        atomicAdd(shared.counts + bin, 1u);
        if (BY_MASS && rest >= BINS) atomicAdd(shared.middles + bin, rest / BINS);
        if (BY_MASS && rest) atomicAdd(shared.lows + bin, rest % BINS);
      });
      __syncthreads();

      const int top = BINS - 1 - OWN_BINS * threadIdx.x;
      float amounts[OWN_BINS], own = 0, all;
#pragma unroll
      for (int i = 0; i < OWN_BINS; ++i) {
        const u32 bin = top - i, edge = prefix | bin << shift;
        const float least = __uint_as_float(edge), unit = __uint_as_float(edge + 1) - least;
        const float units = float(shared.middles[bin]) * BINS + shared.lows[bin];
        own += amounts[i] = BY_MASS ? shared.counts[bin] * least + units * unit : shared.counts[bin];
      }
      float above = sum_before(own, all);
      // If rounding leaves the sum just short, or there are too few, bin 0 keeps them all.
      int found = -1;
#pragma unroll
      for (int i = 0; i < OWN_BINS; ++i) {
        if (found >= 0) continue;
        if ((amounts[i] > 0 && above + amounts[i] >= wanted) || top == i) found = top - i;
        else above += amounts[i];
      }
      if (found > 0) atomicMax(&shared.found, found);
      __syncthreads();
      if (found == shared.found) shared.above = above;
      prefix |= u32(shared.found) << shift;
      __syncthreads();
      wanted -= shared.above;
    }
    return __uint_as_float(prefix);
  }

  // Raises `floor` to where the tokens above it reach `wanted`.
  template <bool BY_MASS>
  DEVICE float cut(float floor, float wanted) {
    floor = fmaxf(floor, LEAST_WEIGHT);
    narrow(floor);
    return fmaxf(floor, select<BY_MASS>(wanted, 3, [&](auto visit) {
      for (int at = threadIdx.x / TEAM; at < listed; at += TEAMS) {
        float scores[PER_LANE];
        read_group(args, logits, list[at], scores);
#pragma unroll
        for (int i = 0; i < PER_LANE; ++i)
          if (weight(scores[i]) >= floor) visit(weight(scores[i]));
      }
    }));
  }

  // The least weight that the settings keep. It leaves `sums` without the others.
  DEVICE float truncate(const Settings& own) {
    float floor = 0;
    if (0 < own.top_k && own.top_k < args.vocab) {
      // At least k tokens reach the k-th highest peak.
      floor = select<false>(own.top_k, 1, [&](auto visit) {
        for (int group = threadIdx.x; group < args.groups; group += THREADS)
          if (peaks[group] >= LEAST_WEIGHT) visit(peaks[group]);
      });
      floor = cut<false>(floor, own.top_k);
      if (own.top_p < 1) sum_from(floor);
    }
    if (own.top_p < 1) {
      // Even a whole vocabulary of weights under `slight` would be outside the nucleus.
      const float all = mass(), slight = fminf((1 - own.top_p) * all / args.vocab, 1);
      floor = cut<true>(fmaxf(floor, slight), own.top_p * all);
    }
    floor = fmaxf(floor, own.min_p);
    if (floor > 0) {
      narrow(floor);
      sum_from(floor);
    }
    return floor;
  }

  DEVICE float score(int token) const { return token < args.vocab ? logits[token] : -infinity(); }

  DEVICE int pick(const Settings& own, int position) {
    const int base = args.base;
    const Best best = best_of(args.groups, [&](int group) { return peaks[group]; });
    peak = best.value;
    if (!(fabsf(peak) < infinity())) return NOT_A_NUMBER;
    if (own.temperature < GREEDY_BELOW) {
      const int first = best.index * base;
      return first + best_of(base, [&](int i) { return score(first + i); }).index;
    }

    scale = LOG2E / own.temperature;
    for (int group = threadIdx.x; group < args.groups; group += THREADS)
      sums[group] *= peaks[group] = weight(peaks[group]);
    __syncthreads();
    const float floor = truncate(own);

    const u64 stream = mix(own.key + mix(position));
    const auto race = [&](int digit, auto weight_of) {
      return best_of(base, [&](int i) {
        const float uniform = (float(u32(mix(stream + digit * base + i) >> 41)) + 0.5f) * 0x1p-23f;
        return weight_of(i) / -logf(uniform);
      }).index;
    };
    const auto sum_of = [&](int group) { return group < args.groups ? sums[group] : 0.f; };
    const int part = race(0, [&](int i) {
      float sum = 0;
#pragma unroll 8
      for (int j = 0; j < base; ++j) sum += sum_of(i * base + j);
      return sum;
    });
    const int group = part * base + race(1, [&](int i) { return sum_of(part * base + i); });
    return group * base + race(2, [&](int i) {
      const float found = weight(score(group * base + i));
      return found >= floor ? found : 0.f;
    });
  }
};

KERNEL draw(const Args args) {
  const u64 row = blockIdx.x, first = row * args.groups;
  const int entry = args.row_entries[row];
  if (entry < 0) return;
  __shared__ Row::Shared shared;
  const float* logits = args.logits + row * args.vocab;
  Row own{args, shared, logits, args.peaks + first, args.sums + first, args.lists + first, 0, 0, 0};
  const Settings settings = args.settings[entry];
  const int position = args.positions[args.logit_rows[row]] + 1;
  const int token = own.pick(settings, position);
  if (threadIdx.x == 0) {
    args.results[row] = token;
    // The next step may be queued already, and needs an id that the model knows.
    args.history[u64(entry) * args.longest + position] = token < 0 ? 0 : token;
  }
}
