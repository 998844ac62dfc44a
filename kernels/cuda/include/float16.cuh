#include <cuda_fp16.h>

using float16 = __half;

template <> struct Format<float16> {
    static INLINE float32 decode(float16 x) { return __half2float(x); }
    static INLINE float16 encode(float64 x) { return __double2half(x); }
    template <class From> static INLINE float16 encode(From x) { return __float2half_rn(float32(x)); }
};
