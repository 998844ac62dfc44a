// Runs a grid on the host. Each thread of a block is a fiber, and the compiler's sanitizer hooks, defined
// at the end, check every access that a kernel makes.
#include <link.h>
#include <setjmp.h>
#include <signal.h>
#include <ucontext.h>

#include <algorithm>
#include <cmath>
#include <cstdarg>
#include <cstdint>
#include <cstdio>
#include <cstring>
#include <iterator>

#include "include/runtime.h"

namespace simulator {

constexpr unsigned MAX_THREADS = 1024, WARP = 32;
constexpr size_t STACK_BYTES = 64 * 1024 + 320;  // not a power of two, so that the tops share no cache set
constexpr int POISON = 0xFF;

Position position;
alignas(1024) unsigned char dynamic_shared[256 * 1024];

// Mirrored by Launch in kernels.py.
struct Launch {
    void (*invoke)(void**);
    void** parameters;
    dim3 grid, block;
    size_t shared_bytes;
    uintptr_t arena;
    size_t arena_bytes;
    const unsigned char* owners;  // for each byte of the arena, one bit per device that may touch it
    int device;
};

namespace {

struct Range {
    uintptr_t start;
    size_t size;
    bool holds(uintptr_t address, size_t bytes) const { return bytes <= size && address - start <= size - bytes; }
};

enum class State { UNSTARTED, READY, AT_BARRIER, AT_EXCHANGE, EXITED };

struct Fiber {
    jmp_buf start, resume;
    State state;
    uint3 index;
    bool vote;
    unsigned mask;
    unsigned long long offered;
};

alignas(64) char stacks[MAX_THREADS][STACK_BYTES];
Fiber fibers[MAX_THREADS];
unsigned long long exchanged[MAX_THREADS];
unsigned created, threads, running;
int votes;
Launch launch;
Range module, static_shared;
jmp_buf scheduler;
sigjmp_buf abandon;
char message[512];

void fiber_main() {
    if (_setjmp(fibers[running].start)) {
        launch.invoke(launch.parameters);
        fibers[running].state = State::EXITED;
    }
    _longjmp(scheduler, 1);
}

// ucontext only gives a fiber its stack: switching with it costs a system call.
void create_fiber() {
    ucontext_t context;
    getcontext(&context);
    running = created++;
    context.uc_stack = {stacks[running], 0, STACK_BYTES};
    makecontext(&context, fiber_main, 0);
    if (!_setjmp(scheduler)) setcontext(&context);
}

void step(unsigned thread) {
    Fiber& fiber = fibers[running = thread];
    position.thread = fiber.index;
    if (!_setjmp(scheduler)) _longjmp(fiber.state == State::UNSTARTED ? fiber.start : fiber.resume, 1);
}

void pause_at(State state) {
    fibers[running].state = state;
    if (!_setjmp(fibers[running].resume)) _longjmp(scheduler, 1);
}

bool release_exchange(unsigned thread) {
    const unsigned first = thread - thread % WARP, mask = fibers[thread].mask;
    const unsigned lanes = std::min(WARP, threads - first);
    unsigned present = 0;
    for (unsigned lane = 0; lane < lanes; lane++) {
        const Fiber& other = fibers[first + lane];
        if (!(mask >> lane & 1) || other.state == State::EXITED) continue;
        if (other.state != State::AT_EXCHANGE || other.mask != mask) return false;
        present |= 1u << lane;
    }
    for (unsigned lane = 0; lane < lanes; lane++) {
        if (!(present >> lane & 1)) continue;
        Fiber& other = fibers[first + lane];
        exchanged[first + lane] = other.offered;
        other.mask = present;
        other.state = State::READY;
    }
    return true;
}

// Let every group that is complete go on. False once all threads have exited.
bool release_waiters() {
    bool released = false, exchanging = false;
    for (unsigned thread = 0; thread < threads; thread++) {
        if (fibers[thread].state != State::AT_EXCHANGE) continue;
        exchanging = true;
        released |= release_exchange(thread);
    }
    if (released) return true;
    if (exchanging) fault("deadlock: a warp operation waits for a lane that is waiting elsewhere");
    votes = 0;
    for (unsigned thread = 0; thread < threads; thread++) {
        if (fibers[thread].state != State::AT_BARRIER) continue;
        fibers[thread].state = State::READY;
        votes += fibers[thread].vote;
        released = true;
    }
    return released;
}

void run_block() {
    memset(dynamic_shared, POISON, launch.shared_bytes);
    memset(reinterpret_cast<void*>(static_shared.start), POISON, static_shared.size);
    for (unsigned thread = 0; thread < threads; thread++) fibers[thread].state = State::UNSTARTED;
    do {
        // Thread 0 runs in the middle, so a missing barrier shows whether it is the reader or the writer.
        for (unsigned turn = 0; turn < threads; turn++) {
            const unsigned thread = (turn + threads / 2) % threads;
            if (fibers[thread].state <= State::READY) step(thread);
        }
    } while (release_waiters());
}

void run_grid() {
    const dim3 size = position.block_size = launch.block, grid = position.grid_size = launch.grid;
    threads = size.x * size.y * size.z;
    while (created < threads) create_fiber();
    for (unsigned thread = 0; thread < threads; thread++)
        fibers[thread].index = {thread % size.x, thread / size.x % size.y, thread / size.x / size.y};
    uint3& block = position.block;
    for (block.z = 0; block.z < grid.z; block.z++)
        for (block.y = 0; block.y < grid.y; block.y++)
            for (block.x = 0; block.x < grid.x; block.x++) run_block();
}

// __shared__ is compiled as thread_local, so the library's TLS block is exactly its shared memory.
int find_module(dl_phdr_info* library, size_t, void*) {
    module = {library->dlpi_addr, 0};
    for (int i = 0; i < library->dlpi_phnum; i++) {
        const auto& segment = library->dlpi_phdr[i];
        if (segment.p_type == PT_LOAD) module.size = segment.p_vaddr + segment.p_memsz;
        if (segment.p_type == PT_TLS) static_shared = {uintptr_t(library->dlpi_tls_data), segment.p_memsz};
    }
    return module.holds(uintptr_t(launch.invoke), 1);
}

void on_signal(int number) { fault("%s", number == SIGFPE ? "integer division fault" : strsignal(number)); }

inline void check_access(uintptr_t address, size_t bytes, const char* kind) {
    if (Range{uintptr_t(stacks[running]), STACK_BYTES}.holds(address, bytes)) return;
    if (Range{launch.arena, launch.arena_bytes}.holds(address, bytes)) {
        const unsigned char* owners = launch.owners + (address - launch.arena);
        if ((owners[0] & owners[bytes - 1]) >> launch.device & 1) return;
        if (owners[0] && owners[bytes - 1]) fault("%s of another device's memory", kind);
    } else if (Range{uintptr_t(&position), sizeof position}.holds(address, bytes) ||
               static_shared.holds(address, bytes) || module.holds(address, bytes) ||
               Range{uintptr_t(dynamic_shared), launch.shared_bytes}.holds(address, bytes) ||
               Range{uintptr_t(exchanged), sizeof exchanged}.holds(address, bytes)) {
        return;
    }
    fault("out-of-bounds %s of %zu bytes at %#zx", kind, bytes, address);
}

}  // namespace

int barrier(bool vote) {
    fibers[running].vote = vote;
    pause_at(State::AT_BARRIER);
    return votes;
}

Lanes exchange(unsigned mask, unsigned long long value) {
    if (!(mask >> running % WARP & 1)) fault("a lane is missing from its own mask %#x", mask);
    fibers[running].mask = mask;
    fibers[running].offered = value;
    pause_at(State::AT_EXCHANGE);
    return {fibers[running].mask, exchanged + running - running % WARP};
}

void fault(const char* format, ...) {
    va_list arguments;
    va_start(arguments, format);
    const int length = vsnprintf(message, sizeof message / 2, format, arguments);
    va_end(arguments);
    const uint3 thread = position.thread, block = position.block;
    snprintf(message + length, sizeof message / 2, ", in thread (%u, %u, %u) of block (%u, %u, %u)", thread.x,
             thread.y, thread.z, block.x, block.y, block.z);
    siglongjmp(abandon, 1);
}

unsigned encode(double value, SmallFloat format, bool saturate) {
    const int mantissa = format.mantissa_bits, width = format.exponent_bits + mantissa;
    const unsigned nan = (1u << width) - 1, sign = unsigned(std::signbit(value)) << width;
    const unsigned overflow = format.has_infinity ? nan >> mantissa << mantissa : nan;
    if (std::isnan(value)) return nan;
    const int lowest = 2 - (1 << (format.exponent_bits - 1));
    const double magnitude = std::min(std::fabs(value), 1e300);
    const int exponent = std::max(std::ilogb(magnitude), lowest);
    // The leading 1 of the rounded significand carries into the exponent field.
    const unsigned bits = ((exponent - lowest) << mantissa) + unsigned(std::rint(std::ldexp(magnitude, mantissa - exponent)));
    return sign | std::min(bits, overflow - saturate);
}

float decode(unsigned bits, SmallFloat format) {
    const int mantissa = format.mantissa_bits, width = format.exponent_bits + mantissa;
    const unsigned nan = (1u << width) - 1, magnitude = bits & nan;
    const unsigned overflow = format.has_infinity ? nan >> mantissa << mantissa : nan;
    const float sign = bits >> width ? -1 : 1;
    if (magnitude >= overflow) return format.has_infinity && magnitude == overflow ? sign * INFINITY : NAN;
    const int lowest = 2 - (1 << (format.exponent_bits - 1)), steps = std::max(int(magnitude >> mantissa) - 1, 0);
    return sign * std::ldexp(float(magnitude - (steps << mantissa)), lowest + steps - mantissa);
}

// Returns null, or a description of the fault that stopped the kernel.
extern "C" const char* simulator_run(const Launch* request, void (*allocate_static_shared)()) {
    constexpr int SIGNALS[] = {SIGSEGV, SIGBUS, SIGFPE, SIGILL};
    struct sigaction handler = {}, saved[std::size(SIGNALS)];
    handler.sa_handler = on_signal;
    launch = *request;
    allocate_static_shared();
    dl_iterate_phdr(find_module, nullptr);
    message[0] = 0;
    for (size_t i = 0; i < std::size(SIGNALS); i++) sigaction(SIGNALS[i], &handler, &saved[i]);
    if (!sigsetjmp(abandon, true)) run_grid();
    for (size_t i = 0; i < std::size(SIGNALS); i++) sigaction(SIGNALS[i], &saved[i], nullptr);
    return message[0] ? message : nullptr;
}

#define ACCESS_HOOKS(N)                                                                              \
    extern "C" void __asan_load##N##_noabort(uintptr_t address) { check_access(address, N, "read"); } \
    extern "C" void __asan_store##N##_noabort(uintptr_t address) { check_access(address, N, "write"); }
ACCESS_HOOKS(1) ACCESS_HOOKS(2) ACCESS_HOOKS(4) ACCESS_HOOKS(8) ACCESS_HOOKS(16)
extern "C" void __asan_loadN_noabort(uintptr_t address, size_t bytes) { check_access(address, bytes, "read"); }
extern "C" void __asan_storeN_noabort(uintptr_t address, size_t bytes) { check_access(address, bytes, "write"); }
extern "C" void __asan_handle_no_return() {}
extern "C" void __asan_before_dynamic_init(const char*) {}
extern "C" void __asan_after_dynamic_init() {}
extern "C" void __ubsan_handle_type_mismatch_v1(void*, uintptr_t address) { fault("misaligned access at %#zx", address); }

// The sanitizer leaves calls to memcpy alone, so the linker sends them here.
extern "C" void* __wrap_memcpy(void* to, const void* from, size_t bytes) {
    if (!bytes) return to;
    check_access(uintptr_t(from), bytes, "read");
    check_access(uintptr_t(to), bytes, "write");
    return memcpy(to, from, bytes);
}

}  // namespace simulator
