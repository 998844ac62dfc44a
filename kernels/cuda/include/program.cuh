// What every kernel family does with an expression graph: load its inputs, evaluate it, store its results.
// render.py defines `compute` and these lists, in which n numbers the arrays:
//   INPUTS, STAGED, OUTPUTS   X(n, dtype, access); STAGED inputs go through shared memory
//   REDUCTIONS                X(n, dtype, reducer)
//   POSITIONS                 X(n), an array whose values are its own offsets
//   SCALARS                   X(n, dtype)

// Asking for few lets the compiler spend registers on keeping loads in flight.
[[maybe_unused]] constexpr int kFewestResidentBlocks = kThreads > 256 ? 1024 / kThreads : 4;

#define READ_PARAMETER(n, T, ...) const T* array##n,
#define WRITTEN_PARAMETER(n, T, ...) T* array##n,
#define SCALAR_PARAMETER(n, T) T scalar##n,
#define PARAMETERS \
    INPUTS(READ_PARAMETER) STAGED(READ_PARAMETER) OUTPUTS(WRITTEN_PARAMETER) REDUCTIONS(WRITTEN_PARAMETER) \
    SCALARS(SCALAR_PARAMETER)

#define ARRAY_NAME(n, ...) array##n,
#define SCALAR_NAME(n, T) scalar##n,
#define ARGUMENTS \
    INPUTS(ARRAY_NAME) STAGED(ARRAY_NAME) OUTPUTS(ARRAY_NAME) REDUCTIONS(ARRAY_NAME) SCALARS(SCALAR_NAME)

#define READ_FIELD(n, T, ...) const T* array##n;
#define WRITTEN_FIELD(n, T, ...) T* array##n;
#define SCALAR_FIELD(n, T) T scalar##n;
struct Operands {
    INPUTS(READ_FIELD) STAGED(READ_FIELD)
    OUTPUTS(WRITTEN_FIELD) REDUCTIONS(WRITTEN_FIELD)
    SCALARS(SCALAR_FIELD)
};

#define PACK_FIELD(n, T, access) Pack<T, Width> array##n;
#define POSITION_FIELD(n) Pack<Index, Width> array##n;
#define TERM_FIELD(n, T, Reducer) Reducer::Term array##n;
template <int Width> struct Inputs {
    INPUTS(PACK_FIELD) STAGED(PACK_FIELD) POSITIONS(POSITION_FIELD)
};
struct Terms {
    REDUCTIONS(TERM_FIELD)
};
template <int Width> struct Results {
    OUTPUTS(PACK_FIELD)
    Terms terms[Width];
};

#define LOAD(n, T, access) inputs.array##n = load_pack<n, access>(operands.array##n, place);
#define LOAD_POSITION(n) \
    _Pragma("unroll") for (int lane = 0; lane < Width; ++lane) \
        inputs.array##n.lanes[lane] = place.lanes[lane].of[n];
template <int Width> INLINE Inputs<Width> load_inputs(const Operands& operands, const Place<Width>& place) {
    Inputs<Width> inputs{};
    INPUTS(LOAD) POSITIONS(LOAD_POSITION)
    return inputs;
}

// Stores the elementwise results. Each lane's terms of the reductions are left to the caller.
#define STORE(n, T, access) store_pack<n, access>(operands.array##n, place, results.array##n);
template <int Width> INLINE Results<Width> evaluate(const Operands& operands, const Inputs<Width>& inputs,
                                                    const Place<Width>& place) {
    Results<Width> results;
#pragma unroll
    for (int lane = 0; lane < Width; ++lane) compute(operands, inputs, results, lane);
    OUTPUTS(STORE)
    return results;
}
