#pragma once
#include "cuda_bf16.h"

// As in NVIDIA's header, the constructors saturate, and the conversion functions give the choice.
struct __nv_fp8_e4m3 : simulator::Stored<unsigned char, 4, 3, false, true> { using Stored::Stored; };
struct __nv_fp8_e5m2 : simulator::Stored<unsigned char, 5, 2, true, true> { using Stored::Stored; };
using __nv_fp8_storage_t = unsigned char;
enum __nv_saturation_t { __NV_NOSAT, __NV_SATFINITE };
enum __nv_fp8_interpretation_t { __NV_E4M3, __NV_E5M2 };

namespace simulator {
inline SmallFloat format_of(__nv_fp8_interpretation_t kind) {
    return kind == __NV_E4M3 ? __nv_fp8_e4m3::FORMAT : __nv_fp8_e5m2::FORMAT;
}
}  // namespace simulator

inline __nv_fp8_storage_t __nv_cvt_double_to_fp8(double value, __nv_saturation_t saturation, __nv_fp8_interpretation_t kind) {
    return simulator::encode(value, simulator::format_of(kind), saturation == __NV_SATFINITE);
}
inline __nv_fp8_storage_t __nv_cvt_float_to_fp8(float value, __nv_saturation_t saturation, __nv_fp8_interpretation_t kind) {
    return __nv_cvt_double_to_fp8(value, saturation, kind);
}
inline __half __nv_cvt_fp8_to_halfraw(__nv_fp8_storage_t bits, __nv_fp8_interpretation_t kind) {
    return simulator::decode(bits, simulator::format_of(kind));
}
