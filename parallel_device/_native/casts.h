/* Casts between dense runs of numbers, as C and so NumPy makes them. NumPy does not export its own loops for these. */
#include <stddef.h>
#include <stdint.h>

typedef void (*CastLoop)(const void *source, void *target, ptrdiff_t count);

/* The real types, in the order of `CAST_ORDER` in loops.pxi. A boolean is any byte, of which all but 0 are true. */
#define EACH_REAL(X, ARG) \
    X(ARG, flag) X(ARG, int8_t) X(ARG, uint8_t) X(ARG, int16_t) X(ARG, uint16_t) X(ARG, int32_t) X(ARG, uint32_t) \
    X(ARG, int64_t) X(ARG, uint64_t) X(ARG, float) X(ARG, double)
typedef uint8_t flag;

#define DEFINE_LOOP(NAME, SOURCE, TARGET, STATEMENT) \
    static void NAME(const void *source, void *target, ptrdiff_t count) { \
        const SOURCE *in = (const SOURCE *)source; \
        TARGET *out = (TARGET *)target; \
        for (ptrdiff_t i = 0; i < count; i++) { STATEMENT; } \
    }
#define IS_FLAG(TYPE) (#TYPE[0] == 'f' && #TYPE[2] == 'a')
#define VALUE(SOURCE, TARGET) (IS_FLAG(SOURCE) || IS_FLAG(TARGET) ? (TARGET)(in[i] != 0) : (TARGET)in[i])
#define DEFINE_REAL(TARGET, SOURCE) DEFINE_LOOP(SOURCE##_to_##TARGET, SOURCE, TARGET, out[i] = VALUE(SOURCE, TARGET))
#define DEFINE_COMPLEX(PART, SOURCE) \
    DEFINE_LOOP(SOURCE##_to_complex_##PART, SOURCE, PART, out[2 * i] = VALUE(SOURCE, PART); out[2 * i + 1] = 0)

EACH_REAL(DEFINE_REAL, flag) EACH_REAL(DEFINE_REAL, int8_t) EACH_REAL(DEFINE_REAL, uint8_t)
EACH_REAL(DEFINE_REAL, int16_t) EACH_REAL(DEFINE_REAL, uint16_t) EACH_REAL(DEFINE_REAL, int32_t)
EACH_REAL(DEFINE_REAL, uint32_t) EACH_REAL(DEFINE_REAL, int64_t) EACH_REAL(DEFINE_REAL, uint64_t)
EACH_REAL(DEFINE_REAL, float) EACH_REAL(DEFINE_REAL, double)
EACH_REAL(DEFINE_COMPLEX, float) EACH_REAL(DEFINE_COMPLEX, double)

static void widen_complex(const void *source, void *target, ptrdiff_t count) { float_to_double(source, target, 2 * count); }
static void narrow_complex(const void *source, void *target, ptrdiff_t count) { double_to_float(source, target, 2 * count); }

#define NAME_OF(TARGET, SOURCE) SOURCE##_to_##TARGET,
#define ROW(TARGET) {EACH_REAL(NAME_OF, TARGET)}
/* By target, and then by source. */
static const CastLoop CASTS[13][13] = {
    ROW(flag), ROW(int8_t), ROW(uint8_t), ROW(int16_t), ROW(uint16_t), ROW(int32_t), ROW(uint32_t), ROW(int64_t),
    ROW(uint64_t), ROW(float), ROW(double),
    {EACH_REAL(NAME_OF, complex_float) NULL, narrow_complex},
    {EACH_REAL(NAME_OF, complex_double) widen_complex, NULL},
};
#undef ROW
#undef VALUE
