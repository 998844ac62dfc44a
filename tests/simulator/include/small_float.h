// The storage type behind the fp16, bf16 and fp8 headers. Arithmetic goes through float.
#pragma once

namespace simulator {

template <class Bits, int EXPONENT_BITS, int MANTISSA_BITS, bool HAS_INFINITY, bool SATURATES> struct Stored {
    static constexpr SmallFloat FORMAT = {EXPONENT_BITS, MANTISSA_BITS, HAS_INFINITY};
    Bits __x;

    Stored() = default;
    template <class T> Stored(T value) : __x(encode(double(value), FORMAT, SATURATES)) {}
    operator float() const { return decode(__x, FORMAT); }
    Stored& operator+=(Stored other) { return *this = float(*this) + float(other); }
    Stored& operator-=(Stored other) { return *this = float(*this) - float(other); }
    Stored& operator*=(Stored other) { return *this = float(*this) * float(other); }
    Stored& operator/=(Stored other) { return *this = float(*this) / float(other); }
};

}  // namespace simulator

#define SIMULATOR_16_BIT_FLOAT(T, name)                                                   \
    struct alignas(4) T##2 { T x, y; };                                                   \
    inline float __##name##2float(T value) { return value; }                              \
    inline T __float2##name(float value) { return value; }                                \
    inline T __float2##name##_rn(float value) { return value; }                           \
    inline T __double2##name(double value) { return value; }                              \
    inline T __int2##name##_rn(int value) { return value; }                               \
    inline T __uint2##name##_rn(unsigned value) { return value; }                         \
    inline T __ll2##name##_rn(long long value) { return value; }                          \
    inline T __ull2##name##_rn(unsigned long long value) { return value; }                \
    inline unsigned short __##name##_as_ushort(T value) { return value.__x; }             \
    inline T __ushort_as_##name(unsigned short bits) { return __builtin_bit_cast(T, bits); } \
    inline float2 __##name##22float2(T##2 pair) { return {pair.x, pair.y}; }              \
    inline T##2 __floats2##name##2_rn(float x, float y) { return {x, y}; }                \
    inline T __hadd(T x, T y) { return float(x) + float(y); }                             \
    inline T __hsub(T x, T y) { return float(x) - float(y); }                             \
    inline T __hmul(T x, T y) { return float(x) * float(y); }
