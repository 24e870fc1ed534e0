// The passes over the vocabulary that race.py needs. numpy's generator alone takes longer than all of them.
// A token's gap is the top logit less its own, in f32, and its weight is exp(-gap / temperature).
#define Py_LIMITED_API 0x030B0000
#include <Python.h>
#include <math.h>
#include <stdint.h>
#include <string.h>

// The compiler vectorizes these loops. Where the loader can choose, it gets versions for wider registers too.
#if defined(__x86_64__) && defined(__GLIBC__) && (!defined(__clang__) || __clang_major__ >= 14)
#define VECTORIZED __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define VECTORIZED
#endif

enum { LANES = 32, BLOCK = 512 };

// The tokens in a race: those whose logit is at least `floor` and whose gap is at most `max_gap`.
typedef struct {
    Py_buffer logits;  // f32
    float top, floor;
    double temperature;
    float max_gap;
} Field;

typedef struct {
    double time, token;
} Arrival;

// Chris Doty-Humphrey's SFC64, with its state in numpy's order.
typedef struct {
    unsigned long long a, b, c, counter;
} Generator;

static inline uint64_t next_bits(Generator *state) {
    const uint64_t bits = state->a + state->b + state->counter++;
    state->a = state->b ^ (state->b >> 11);
    state->b = state->c + (state->c << 3);
    state->c = (state->c << 24 | state->c >> 40) + bits;
    return bits;
}

static inline uint32_t bits_of(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

static inline float float_of(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

// It masks the bits, because compilers don't vectorize a branch between floats.
static inline float zero_unless(int condition, float value) { return float_of(bits_of(value) & -(uint32_t)condition); }

// 2^x for x from -125 to 0, with a relative error under 4e-6.
static inline float power_of_two(float x) {
    const float rounder = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits
    const float shifted = x + rounder;
    const float r = x - (shifted - rounder);
    // Taylor's series, whose coefficients are ln(2)^n / n!.
    const float series = 1 + r * (0.69314718f + r * (0.24022651f + r * (0.05550411f + r * (0.00961813f + r * 0.00133336f))));
    return float_of(bits_of(series) + (bits_of(shifted) << 23));
}

static inline int is_in(const Field *field, float logit) {
    return (logit >= field->floor) & (field->top - logit <= field->max_gap);
}

static inline float scale_of(const Field *field) { return (float)(-1 / (log(2) * field->temperature)); }

// Floats that aren't negative have the order of their bits, and a minimum of integers vectorizes.
static inline float least_gap(const Field *field, const float *logits, int count) {
    int32_t least = INT32_MAX;
    for (int i = 0; i < count; i++) {
        const int32_t bits = (int32_t)bits_of(field->top - logits[i]);
        least = bits < least ? bits : least;
    }
    return float_of((uint32_t)least);
}

// An f32 sum takes only BLOCK / LANES terms, so it adds little to the weights' error.
VECTORIZED
static double mass(const Field field) {
    const float *logits = field.logits.buf;
    const float *const end = logits + field.logits.len / sizeof(float);
    const float scale = scale_of(&field);
    double total = 0;
    for (; end - logits >= BLOCK; logits += BLOCK) {
        if (least_gap(&field, logits, BLOCK) > field.max_gap) continue;
        float sums[LANES] = {0};
        for (const float *row = logits; row < logits + BLOCK; row += LANES)
            for (int lane = 0; lane < LANES; lane++)
                sums[lane] += zero_unless(is_in(&field, row[lane]), power_of_two((field.top - row[lane]) * scale));
        for (int lane = 0; lane < LANES; lane++) total += sums[lane];
    }
    for (; logits < end; logits++)
        total += zero_unless(is_in(&field, *logits), power_of_two((field.top - *logits) * scale));
    return total;
}

// A token's noise is -log(u), which is more than 1 - u. So it is late unless u > 1 - weight * deadline. With the
// heaviest weight in its block, that rules out nearly every token by one comparison of integers.
VECTORIZED
static Py_ssize_t arrivals(const Field field, Generator state, double deadline, Arrival *found, Py_ssize_t room) {
    const Py_ssize_t tokens = field.logits.len / sizeof(float);
    const float scale = scale_of(&field);
    Py_ssize_t listed = 0;
    for (Py_ssize_t start = 0; start < tokens; start += BLOCK) {
        const float *logits = (const float *)field.logits.buf + start;
        const int count = tokens - start < BLOCK ? (int)(tokens - start) : BLOCK;
        const float gap = least_gap(&field, logits, count);
        const float heaviest = zero_unless(gap <= field.max_gap, power_of_two(gap * scale));
        const double chance = heaviest * deadline + 0x1p-50;  // u has only 52 bits
        const uint64_t least_bits = chance < 1 ? ~(uint64_t)(chance * 0x1p64) : 0;
#pragma GCC unroll 8
        for (int i = 0; i < count; i++) {
            const uint64_t bits = next_bits(&state);
            if (bits < least_bits || !is_in(&field, logits[i])) continue;
            const double u = ((double)(int64_t)(bits >> 12) + 0.5) * 0x1p-52;
            const float weight = power_of_two((field.top - logits[i]) * scale);
            if (1 - u > weight * deadline) continue;
            if (listed == room) return -1;
            found[listed++] = (Arrival){-log(u) / weight, (double)(start + i)};
        }
    }
    return listed;
}

#define FIELD_FORMAT "y*ffdf"
#define FIELD_PARTS(field) &field.logits, &field.top, &field.floor, &field.temperature, &field.max_gap

static PyObject *py_mass(PyObject *module, PyObject *arguments) {
    Field field;
    double total;
    if (!PyArg_ParseTuple(arguments, FIELD_FORMAT, FIELD_PARTS(field))) return NULL;
    Py_BEGIN_ALLOW_THREADS
    total = mass(field);
    Py_END_ALLOW_THREADS
    PyBuffer_Release(&field.logits);
    return PyFloat_FromDouble(total);
}

static PyObject *py_arrivals(PyObject *module, PyObject *arguments) {
    Field field;
    Generator state;
    double deadline;
    Py_buffer found;
    Py_ssize_t listed;
    if (!PyArg_ParseTuple(arguments, FIELD_FORMAT "KKKKdw*", FIELD_PARTS(field), &state.a, &state.b, &state.c,
                          &state.counter, &deadline, &found))
        return NULL;
    Py_BEGIN_ALLOW_THREADS
    listed = arrivals(field, state, deadline, found.buf, found.len / sizeof(Arrival));
    Py_END_ALLOW_THREADS
    PyBuffer_Release(&field.logits);
    PyBuffer_Release(&found);
    return PyLong_FromSsize_t(listed);
}

static PyMethodDef methods[] = {
    {"mass", py_mass, METH_VARARGS, "mass(*field) sums the field's weights."},
    {"arrivals", py_arrivals, METH_VARARGS,
     "arrivals(*field, *state, deadline, found) writes the time and the id, as two f64, of each token that arrives by\n"
     "the deadline, and of a few later ones. It returns how many, or -1 if they don't fit."},
    {NULL, NULL, 0, NULL},
};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_race", .m_size = -1, .m_methods = methods};

PyMODINIT_FUNC PyInit__race(void) { return PyModule_Create(&definition); }
