/* Kernels run with their own floating-point mode: no traps, which simulators often turn on; rounding to nearest; and
 * denormals as zero, since a decaying moment would otherwise slow every step. */
#pragma once

#include <fenv.h>

#ifdef __SSE2__
#include <xmmintrin.h>

typedef unsigned float_mode;

static inline float_mode float_mode_enter(void) {
    enum { NO_TRAPS = 0x1f80, FLUSH_TO_ZERO = 0x8000, DENORMALS_ARE_ZERO = 0x40 };
    float_mode previous = _mm_getcsr();
    _mm_setcsr(NO_TRAPS | FLUSH_TO_ZERO | DENORMALS_ARE_ZERO);
    return previous;
}

static inline void float_mode_leave(float_mode previous) { _mm_setcsr(previous); }
#else
typedef fenv_t float_mode;

static inline float_mode float_mode_enter(void) {
    float_mode previous;
    fegetenv(&previous);
    fesetenv(FE_DFL_ENV);
    return previous;
}

static inline void float_mode_leave(float_mode previous) { fesetenv(&previous); }
#endif
