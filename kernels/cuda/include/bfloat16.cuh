#include <cuda_bf16.h>

using bfloat16 = __nv_bfloat16;

template <> struct Format<bfloat16> {
    static INLINE float32 decode(bfloat16 x) { return __bfloat162float(x); }
    template <class From> static INLINE bfloat16 encode(From x) { return __float2bfloat16_rn(float32(x)); }
};
