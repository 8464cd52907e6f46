// e4m3 to and from the 16-bit type, in integer operations, so that sm_80 and sm_86 have it too.
#pragma once
#include "args.cuh"

// `widen` gives the stored values divided by this, which the caller folds into its scale.
constexpr float WIDENED_UNIT = FP8 && !BF16 ? 256.f : 1.f;

// Bytes 0 and 2 (ODD: 1 and 3) as a pair of 16-bit elements. Moving the fields into place is exact,
// subnormals included, and leaves only the difference of the exponent biases. For bfloat16 that is
// 2^120, too much to carry through a product.
template <bool ODD>
DEVICE u32 widen(u32 bytes) {
  const u32 extended = permute_bytes<ODD ? 0xb391 : 0xa280>(bytes, 0);
  if constexpr (BF16) return multiply_bf16_pairs((extended << 4) & 0x87f087f0, 0x7b807b80);
  else return (extended << 7) & 0xbf80bf80;
}

// a / b, correctly rounded unless it overflows or underflows. The compiler's division covers those
// cases too, in a subroutine that makes the whole kernel spill registers.
DEVICE float divide(float a, float b) {
  const float rough = fast_reciprocal(b);
  const float inverse = fmaf(fmaf(-b, rough, 1.f), rough, rough);
  const float quotient = a * inverse;
  return fmaf(fmaf(-b, quotient, a), inverse, quotient);
}

// Rounds a magnitude to the nearest e4m3, ties to even, and saturates.
DEVICE u32 narrow(float magnitude) {
  const float size = fminf(magnitude, 448.f);
  const u32 bits = bits_of(size);
  const u32 normal = (bits - (120u << 23) + 0x7ffff + ((bits >> 20) & 1)) >> 20;
  const u32 subnormal = bits_of(size + 16384.f) & 0xf;  // a float's step at 2^14 is e4m3's 2^-9
  return size < 0.015625f ? subnormal : normal;
}

// Four 16-bit elements as four stored bytes.
DEVICE u32 quantize(u32 first_pair, u32 second_pair, float scale) {
  u32 bytes = permute_bytes<0x7531>(first_pair, second_pair) & 0x80808080;  // the signs
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const u32 element = ((i < 2 ? first_pair : second_pair) >> (i % 2 * 16)) & 0x7fff;
    const float magnitude = BF16 ? float_of(element << 16) : half_to_float(element);
    bytes |= narrow(divide(magnitude, scale)) << (8 * i);
  }
  return bytes;
}
