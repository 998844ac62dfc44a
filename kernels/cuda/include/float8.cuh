// The float8 formats, rounded as ml_dtypes rounds: to nearest even, and overflow does not saturate.

enum Float8Specials { kInfinityAndNan, kNanIsAllOnes, kNanIsNegativeZero };

template <int MantissaBits, int Bias, Float8Specials Specials> struct Float8 {
    uint8 bits;
};

using float8_e3m4 = Float8<4, 3, kInfinityAndNan>;
using float8_e4m3 = Float8<3, 7, kInfinityAndNan>;
using float8_e4m3b11fnuz = Float8<3, 11, kNanIsNegativeZero>;
using float8_e4m3fn = Float8<3, 7, kNanIsAllOnes>;
using float8_e4m3fnuz = Float8<3, 8, kNanIsNegativeZero>;
using float8_e5m2 = Float8<2, 15, kInfinityAndNan>;
using float8_e5m2fnuz = Float8<2, 16, kNanIsNegativeZero>;

template <int MantissaBits, int Bias, Float8Specials Specials>
struct Format<Float8<MantissaBits, Bias, Specials>> {
    using Stored = Float8<MantissaBits, Bias, Specials>;
    static constexpr int kDroppedBits = 23 - MantissaBits;
    // The first magnitude that is not a finite number.
    static constexpr uint32 kOverflow = Specials == kInfinityAndNan ? 0x80 - (1 << MantissaBits)
                                        : Specials == kNanIsAllOnes ? 0x7f
                                                                    : 0x80;

    static INLINE float32 power_of_two(int exponent) {
        return reinterpret_bits<float32>((127 + exponent) << 23);
    }

    static INLINE float32 decode(Stored x) {
        const uint32 magnitude = x.bits & 0x7f;
        float32 value = reinterpret_bits<float32>(magnitude << kDroppedBits) * power_of_two(127 - Bias);
        if (Specials == kNanIsNegativeZero ? x.bits == 0x80 : magnitude >= kOverflow) {
            const bool infinite = Specials == kInfinityAndNan && magnitude == kOverflow;
            value = infinite ? highest<float32>() : not_a_number<float32>();
        }
        return x.bits & 0x80 ? -value : value;
    }

    static INLINE Stored encode(float32 x) {
        const float32 size = fabsf(x);
        const uint32 bits = reinterpret_bits<uint32>(size), sign = reinterpret_bits<uint32>(x) >> 31 << 7;
        uint32 magnitude;
        if (size < power_of_two(1 - Bias)) {
            // The last place of `anchor` is worth one subnormal step, so the addition does the rounding.
            const float32 anchor = power_of_two(1 - Bias + kDroppedBits);
            magnitude = reinterpret_bits<uint32>(size + anchor) - reinterpret_bits<uint32>(anchor);
        } else {
            const uint32 half = (1 << (kDroppedBits - 1)) - 1 + (bits >> kDroppedBits & 1);
            magnitude = (bits + half - ((127 - Bias) << 23)) >> kDroppedBits;
        }
        if (magnitude >= kOverflow) magnitude = Specials == kInfinityAndNan && x != x ? 0x7f : kOverflow;
        return {uint8(Specials == kNanIsNegativeZero && magnitude == 0 ? 0 : magnitude | sign)};
    }
};
