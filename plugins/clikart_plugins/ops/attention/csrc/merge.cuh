// From partial results to output rows: first across a block's warps, then across blocks.
#pragma once
#include "softmax.cuh"

// One of an item's rows: whose it is, and where its partial results meet.
struct Query {
  int sequence;
  int row;  // among the sequence's
  int part;
  int parts;
  int slot;  // the workspace row of part 0, and the index of its counter
};

DEVICE Query query_of(const Args& args, const Item& item, int row) {
  if (!item.members)
    return {item.sequence, item.first_row + row, item.part, item.parts,
            item.slot + row * item.parts};
  const Member* member =
      reinterpret_cast<const Member*>(args.work_list + item.members) + row / args.group;
  const int head = row % args.group, parts = load_constant(&member->parts);
  return {load_constant(&member->sequence), head, load_constant(&member->part) + item.part, parts,
          load_constant(&member->slot) + head * parts};
}

// One thread's share of a row's softmax state. LANES threads hold a row, in interleaved float4s.
template <int LANES>
struct Partial {
  static constexpr int VECTORS = DIM / 4 / LANES;

  int lane;
  float maximum = NO_MAXIMUM;
  float sum = 0.f;
  float4 output[VECTORS] = {};

  DEVICE int column(int vector) const { return (vector * LANES + lane) * 4; }

  // Takes in `count` rows, in order. BATCH of them load at once, as each load is a trip to L2.
  template <int BATCH, class Load>
  DEVICE void absorb(const float* rows, int stride, int count, Load load) {
#pragma unroll 1
    for (; count > 0; count -= BATCH, rows += BATCH * stride) {
      float2 state[BATCH];
      float4 part[BATCH][VECTORS] = {};
#pragma unroll
      for (int i = 0; i < BATCH; ++i) {
        const float* row = rows + i * stride;
        state[i] =
            i < count ? load(reinterpret_cast<const float2*>(row + DIM)) : float2{NO_MAXIMUM, 0.f};
#pragma unroll
        for (int v = 0; v < VECTORS; ++v)
          if (i < count) part[i][v] = load(reinterpret_cast<const float4*>(row + column(v)));
      }
      float peak = maximum;
#pragma unroll
      for (int i = 0; i < BATCH; ++i) peak = fmaxf(peak, state[i].x);
      scale(fast_exp2(maximum - peak));
      maximum = peak;
#pragma unroll
      for (int i = 0; i < BATCH; ++i) add(fast_exp2(state[i].x - peak), state[i].y, part[i]);
    }
  }

  DEVICE void scale(float factor) {
    sum *= factor;
#pragma unroll
    for (float4& o : output) o = {o.x * factor, o.y * factor, o.z * factor, o.w * factor};
  }

  DEVICE void add(float weight, float part_sum, const float4 (&part)[VECTORS]) {
    sum += weight * part_sum;
#pragma unroll
    for (int v = 0; v < VECTORS; ++v) {
      const float4 o = output[v], p = part[v];
      output[v] = {o.x + weight * p.x, o.y + weight * p.y, o.z + weight * p.z, o.w + weight * p.w};
    }
  }

  DEVICE void store(float* row) const {
    if (lane == 0) store_coherent(reinterpret_cast<float2*>(row + DIM), {maximum, sum});
#pragma unroll
    for (int v = 0; v < VECTORS; ++v)
      store_coherent(reinterpret_cast<float4*>(row + column(v)), output[v]);
  }

  DEVICE void write_output(const Args& args, int index) {
    if (args.sinks) {
      const float sink = load_constant(args.sinks + index % (args.kv_heads * args.group));
      sum += fast_exp2(sink * LOG2E - maximum);
    }
    scale(args.value_scale * WIDENED_UNIT * fast_reciprocal(sum));
    uint2* row = reinterpret_cast<uint2*>(args.out + i64(index) * INPUT_ROW_BYTES);
#pragma unroll
    for (int v = 0; v < VECTORS; ++v)
      if (DIM == HEAD_DIM || column(v) < HEAD_DIM)
        row[column(v) / 4] = {pack(output[v].x, output[v].y), pack(output[v].z, output[v].w)};
  }
};

// Takes the item's results from shared memory to the output. Where other items hold other keys of
// a row, they go to the workspace, and whichever block comes last merges them all, in the order of
// the keys: the result does not depend on which block that is.
template <class S>
DEVICE void finish(const Args& args, const Item& item) {
  // Decode has few rows and many parts, and prefill the opposite. Both keep 16 or more loads going.
  constexpr bool FEW_ROWS = S::ROWS <= 32;
  constexpr int LANES = FEW_ROWS ? DIM / 4 : 4;
  constexpr int BATCH = FEW_ROWS ? 16 : DIM <= 64 ? 8 : DIM <= 128 ? 4 : 2;
  const Row* rows = bookkeeping().rows;
  const i64 first_slot = i64(kv_head()) * args.workspace_rows;
  float* workspace = args.workspace + first_slot * PARTIAL_FLOATS;

#pragma unroll 1
  for (int task = thread_index(); task < item.rows * LANES; task += THREADS) {
    const int row = task / LANES;
    Partial<LANES> partial{task % LANES};
    partial.template absorb<S::PARTS>(reinterpret_cast<const float*>(body()) + row * PARTIAL_FLOATS,
                                      S::ROWS * PARTIAL_FLOATS, S::PARTS,
                                      [](auto* address) { return *address; });
    if (item.parts == 1) {
      partial.write_output(args, rows[row].index);
    } else {
      const Query query = query_of(args, item, row);
      partial.store(workspace + i64(query.slot + query.part) * PARTIAL_FLOATS);
    }
  }
  if (item.parts == 1) return;

  sync_block();
  int* came_last = reinterpret_cast<int*>(body());
  if (thread_index() < item.rows) {
    const Query query = query_of(args, item, thread_index());
    const u32 last = query.parts - 1;
    came_last[thread_index()] = count_up(args.counters + first_slot + query.slot, last) == last;
  }
  sync_block();

#pragma unroll 1
  for (int task = thread_index(); task < item.rows * LANES; task += THREADS) {
    const int row = task / LANES;
    if (!came_last[row]) continue;
    const Query query = query_of(args, item, row);
    Partial<LANES> partial{task % LANES};
    partial.template absorb<BATCH>(workspace + i64(query.slot) * PARTIAL_FLOATS, PARTIAL_FLOATS,
                                   query.parts,
                                   [](auto* address) { return load_coherent(address); });
    partial.write_output(args, rows[row].index);
  }
}
