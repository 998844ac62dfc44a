// The built-in dtypes under their dlbridge names, and conversion between any two dtypes.

#define INLINE __device__ __forceinline__

using int8 = signed char;
using int16 = short;
using int32 = int;
using int64 = long long;
using uint8 = unsigned char;
using uint16 = unsigned short;
using uint32 = unsigned int;
using uint64 = unsigned long long;
using float32 = float;
using float64 = double;

template <class A, class B> constexpr bool kSame = false;
template <class A> constexpr bool kSame<A, A> = true;
template <class T> constexpr bool kFloat = kSame<T, float32> || kSame<T, float64>;
template <class T> constexpr bool kSigned =
    kSame<T, int8> || kSame<T, int16> || kSame<T, int32> || kSame<T, int64>;
template <class T> constexpr bool kUnsigned =
    kSame<T, uint8> || kSame<T, uint16> || kSame<T, uint32> || kSame<T, uint64>;
template <class T> constexpr bool kInteger = kSigned<T> || kUnsigned<T>;

template <class To, class From> INLINE To reinterpret_bits(const From& from) {
    static_assert(sizeof(To) == sizeof(From));
    To to;
    memcpy(&to, &from, sizeof(To));
    return to;
}

template <class T> INLINE T not_a_number() { return T(reinterpret_bits<float32>(0x7fc00000)); }

// Infinity, for a float.
template <class T> INLINE T highest() {
    if constexpr (kFloat<T>) return T(reinterpret_bits<float32>(0x7f800000));
    else return T(~0ull >> (64 - 8 * sizeof(T) + kSigned<T>));
}

template <class T> INLINE T lowest() {
    if constexpr (kFloat<T>) return -highest<T>();
    else if constexpr (kSigned<T>) return T(-highest<T>() - 1);
    else return T(0);
}

template <class T> INLINE T lowest_finite() {
    if constexpr (kSame<T, float32>) return -3.402823466e38f;
    else return -1.7976931348623157e308;
}

// How a dtype is read as a number and made from one. Each storage-only dtype specializes it.
template <class T> struct Format {
    static INLINE T decode(T x) { return x; }
    template <class From> static INLINE T encode(From x) {
        if constexpr (kInteger<T> && kFloat<From>) {
            if (x != x) return 0;
            return x <= From(lowest<T>()) ? lowest<T>() : x >= From(highest<T>()) ? highest<T>() : T(x);
        } else {
            return T(x);
        }
    }
};

template <class To, class From> INLINE To convert(From x) {
    if constexpr (kSame<To, From>) return x;
    else return Format<To>::encode(Format<From>::decode(x));
}
