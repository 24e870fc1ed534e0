// The Python module. Arrays come through the buffer protocol, so nothing links against numpy or torch.
// Each function takes its numbers and then its arrays, and checks every array's size against those numbers.
#define Py_LIMITED_API 0x030B0000
#include <Python.h>
#include <string.h>

#include "core.h"

enum {
    MAX_ARRAYS = 9,
    MAX_SIZE = 1 << 28,  // of a dimension, so that products of sizes can't overflow
    // Letting go of the GIL wakes any thread that waits for it, which costs more than this many multiply-adds.
    LONG_WORK = 1 << 18,
    ELEMENT_WORK = 8,  // an element of a norm or an activation, in multiply-adds
};

// A call's arguments, which are read in order. After a failure, the rest read as zeros.
typedef struct {
    PyObject *const *next;
    Py_ssize_t left;
    int failed, held;
    Py_buffer views[MAX_ARRAYS];
} Call;

typedef enum { READ = PyBUF_SIMPLE, WRITE = PyBUF_WRITABLE } Access;

static void require(Call *call, int condition, const char *message) {
    if (call->failed || condition) return;
    PyErr_SetString(PyExc_ValueError, message);
    call->failed = 1;
}

static PyObject *next_argument(Call *call) {
    require(call, call->left > 0, "too few arguments");
    if (call->failed) return NULL;
    call->left--;
    return *call->next++;
}

static Core *take_core(Call *call) {
    PyObject *object = next_argument(call);
    Core *core = object ? PyCapsule_GetPointer(object, "core") : NULL;
    if (!core) call->failed = 1;
    return core;
}

static int take_up_to(Call *call, long most) {
    PyObject *object = next_argument(call);
    const long value = object ? PyLong_AsLong(object) : 0;
    if (value == -1 && PyErr_Occurred()) call->failed = 1;
    require(call, value >= 0 && value <= most, "a number is out of range");
    return call->failed ? 0 : (int)value;
}

static int take_size(Call *call) { return take_up_to(call, MAX_SIZE); }
static int take_flag(Call *call) { return take_up_to(call, 1); }
static Format take_format(Call *call) { return (Format)take_up_to(call, EXPANDED - 1); }

static float take_float(Call *call) {
    PyObject *object = next_argument(call);
    const double value = object ? PyFloat_AsDouble(object) : 0;
    if (value == -1 && PyErr_Occurred()) call->failed = 1;
    return (float)value;
}

// The array stays held until the call ends. NULL after a failure.
static const Py_buffer *take_view(Call *call, int flags) {
    PyObject *object = next_argument(call);
    if (object && PyObject_GetBuffer(object, &call->views[call->held], flags) == 0) return &call->views[call->held++];
    call->failed = 1;
    return NULL;
}

static void *take_bytes(Call *call, Access access, size_t bytes) {
    const Py_buffer *view = take_view(call, access);
    if (view) require(call, (size_t)view->len == bytes, "an array has the wrong size");
    return call->failed ? NULL : view->buf;
}

static float *take_floats(Call *call, Access access, Py_ssize_t rows, Py_ssize_t width) {
    const Py_buffer *view = take_view(call, access | PyBUF_STRIDES | PyBUF_FORMAT);
    if (!view) return NULL;
    const int shaped = view->ndim == 2 && view->shape[0] == rows && view->shape[1] == width;
    if (shaped && !strcmp(view->format, "f") && PyBuffer_IsContiguous(view, 'C')) return view->buf;
    PyErr_Format(PyExc_ValueError, "expected contiguous f32 [%zd, %zd]", rows, width);
    call->failed = 1;
    return NULL;
}

static const float *take_floats_or_none(Call *call, Py_ssize_t rows, Py_ssize_t width) {
    if (call->left < 1 || *call->next != Py_None) return take_floats(call, READ, rows, width);
    next_argument(call);
    return NULL;
}

// A stack of `count` matrices.
static uint8_t *take_blocks(Call *call, Access access, Format format, int count, int outputs, int inputs) {
    require(call, !has_super_groups(format) || inputs % (SUPER_GROUPS * GROUP) == 0, "expected whole super-groups");
    const size_t panels = (size_t)count * ceil_div(outputs, PANEL);
    return take_bytes(call, access, panels * panel_bytes(format, ceil_div(inputs, GROUP)));
}

static void out_of_memory(Call *call) {
    PyErr_NoMemory();
    call->failed = 1;
}

static PyObject *run_call(void (*body)(Call *), PyObject *const *arguments, Py_ssize_t count) {
    Call call;
    call.next = arguments;
    call.left = count;
    call.failed = call.held = 0;
    body(&call);
    while (call.held) PyBuffer_Release(&call.views[--call.held]);
    if (call.failed) return NULL;
    Py_RETURN_NONE;
}

#define FUNCTION(name)                                                                           \
    static void body_##name(Call *call);                                                         \
    static PyObject *py_##name(PyObject *module, PyObject *const *arguments, Py_ssize_t count) { \
        return run_call(body_##name, arguments, count);                                          \
    }                                                                                            \
    static void body_##name(Call *call)

// Runs the statement if the arguments were good, and without the GIL if `work` multiply-adds are long.
#define COMPUTE(work, statement)                                                   \
    if (!call->failed) {                                                           \
        PyThreadState *saved = (work) >= LONG_WORK ? PyEval_SaveThread() : NULL;   \
        statement;                                                                 \
        if (saved) PyEval_RestoreThread(saved);                                    \
    }

FUNCTION(set_table) {
    const Format format = take_format(call);
    const int bytes = take_up_to(call, MAX_TABLE_BYTES);
    require(call, LAYOUTS[format].looked_up || is_grid(format), "the format has no table");
    const int8_t *table = take_bytes(call, READ, bytes);
    if (!call->failed) core_set_table(format, table, bytes);
}

FUNCTION(embed) {
    const Format format = take_format(call);
    const int rows = take_size(call), outputs = take_size(call), inputs = take_size(call);
    const uint8_t *weights = take_blocks(call, READ, format, 1, outputs, inputs);
    const int32_t *tokens = take_bytes(call, READ, rows * sizeof *tokens);
    float *out = take_floats(call, WRITE, rows, inputs);
    for (int row = 0; row < rows && !call->failed; row++)
        require(call, tokens[row] >= 0 && tokens[row] < outputs, "a token is outside the vocabulary");
    COMPUTE((double)rows * inputs * PANEL, core_embed(format, weights, tokens, out, rows, inputs));
}

FUNCTION(linear) {
    Core *core = take_core(call);
    const Format format = take_format(call);
    const int rows = take_size(call), outputs = take_size(call), inputs = take_size(call);
    const uint8_t *weights = take_blocks(call, READ, format, 1, outputs, inputs);
    const float *x = take_floats(call, READ, rows, inputs);
    const float *add = take_floats_or_none(call, rows, outputs);
    float *out = take_floats(call, WRITE, rows, outputs);
    int failed = 0;
    COMPUTE((double)rows * inputs * outputs,
            failed = core_linear(core, format, weights, x, add, out, rows, inputs, outputs));
    if (failed) out_of_memory(call);
}

FUNCTION(rms_norm) {
    Core *core = take_core(call);
    const int rows = take_size(call), row_width = take_size(call), pieces = take_size(call), width = take_size(call);
    const float epsilon = take_float(call);
    require(call, (int64_t)pieces * width <= row_width, "the norm is wider than a row");
    const float *weight = take_bytes(call, READ, sizeof *weight * pieces * width);
    const float *x = take_floats(call, READ, rows, row_width);
    float *out = take_floats(call, WRITE, rows, row_width);
    COMPUTE((double)rows * row_width * ELEMENT_WORK,
            core_rms_norm(core, x, weight, out, rows, row_width, pieces, width, epsilon));
}

FUNCTION(gate) {
    Core *core = take_core(call);
    const int rows = take_size(call), width = take_size(call), gelu = take_flag(call);
    const float *x = take_floats(call, READ, rows, 2 * width);
    float *out = take_floats(call, WRITE, rows, width);
    COMPUTE((double)rows * width * ELEMENT_WORK, core_gate(core, x, out, rows, width, gelu));
}

FUNCTION(sigmoid_gate) {
    Core *core = take_core(call);
    const int rows = take_size(call), width = take_size(call), gate_width = take_size(call);
    require(call, gate_width == width || gate_width == 1, "expected one gate for a row, or one for each value");
    float *x = take_floats(call, WRITE, rows, width);
    const float *gates = take_floats(call, READ, rows, gate_width);
    COMPUTE((double)rows * width * ELEMENT_WORK, core_sigmoid_gate(core, x, gates, rows, width, gate_width));
}

FUNCTION(soft_cap) {
    Core *core = take_core(call);
    const int rows = take_size(call), width = take_size(call);
    const float cap = take_float(call);
    float *x = take_floats(call, WRITE, rows, width);
    COMPUTE((double)rows * width * ELEMENT_WORK, core_soft_cap(core, x, rows, width, cap));
}

FUNCTION(rotation) {
    enum { ANGLE_WORK = 256 };  // a sine and a cosine in double precision
    const int position = take_size(call), rows = take_size(call), pairs = take_size(call);
    const float scale = take_float(call);
    const float *frequencies = take_bytes(call, READ, pairs * sizeof *frequencies);
    float *out = take_floats(call, WRITE, rows, 2 * pairs);
    COMPUTE((double)rows * pairs * ANGLE_WORK, core_rotation(frequencies, out, position, rows, pairs, scale));
}

FUNCTION(rope) {
    Core *core = take_core(call);
    const int rows = take_size(call), width = take_size(call);
    const int heads = take_size(call), head_dim = take_size(call), pairs = take_size(call);
    require(call, (int64_t)heads * head_dim <= width && 2 * pairs <= head_dim, "the rotation is wider than a row");
    const float *rotation = take_floats(call, READ, rows, 2 * pairs);
    float *x = take_floats(call, WRITE, rows, width);
    COMPUTE((double)rows * width * ELEMENT_WORK, core_rope(core, x, rotation, rows, width, heads, head_dim, pairs));
}

// Cell numbers come from a peer.
static void check_segments(Call *call, const DeltaNet *d, int count, int rows, int cells) {
    require(call, d->starts[0] == 0 && d->starts[d->span_count] == count, "the spans don't add up to the segments");
    for (int span = 0; span < d->span_count; span++)
        require(call, d->starts[span] < d->starts[span + 1], "a span has no segments");
    int64_t row = 0;
    for (const Segment *s = d->segments; s < d->segments + count; row += s++->rows) {
        require(call, s->first_row == row && s->rows >= 0, "a segment is malformed");
        require(call, s->source < cells && s->target >= 0 && s->target < cells, "a span names a cell outside the pool");
    }
    require(call, row == rows, "the segments don't add up to the rows");
}

FUNCTION(delta_net) {
    enum { MAX_HEADS = 1 << 12, MAX_SPANS = 1 << 18 };  // so that their products fit an int
    Core *core = take_core(call);
    DeltaNet d;
    const int rows = take_size(call), segment_count = take_size(call);
    d.span_count = take_up_to(call, MAX_SPANS);
    d.key_heads = take_up_to(call, MAX_HEADS);
    d.value_heads = take_up_to(call, MAX_HEADS);
    d.key_dim = take_up_to(call, MAX_DELTA_DIM);
    d.value_dim = take_up_to(call, MAX_DELTA_DIM);
    d.tiled = take_flag(call);
    d.epsilon = take_float(call);
    require(call, d.key_dim && d.value_dim && d.key_heads && d.value_heads && d.value_heads % d.key_heads == 0,
            "the heads are malformed");
    d.starts = take_bytes(call, READ, (d.span_count + 1) * sizeof *d.starts);
    d.segments = take_bytes(call, READ, segment_count * sizeof *d.segments);
    d.taps = take_floats(call, READ, 1, CONV_TAPS * delta_channels(&d));
    d.decay = take_floats(call, READ, 1, 2 * d.value_heads);
    d.norm = take_floats(call, READ, 1, d.value_dim);
    const int cells = take_size(call);
    d.cells = take_floats(call, WRITE, cells, delta_cell_floats(&d));
    d.qkvz = take_floats(call, READ, rows, delta_row_width(&d));
    d.strengths = take_floats(call, READ, rows, 2 * d.value_heads);
    d.out = take_floats(call, WRITE, rows, d.value_heads * d.value_dim);
    if (call->failed) return;
    check_segments(call, &d, segment_count, rows, cells);
    COMPUTE(core_delta_work(&d, rows), core_delta_net(core, &d, rows));
}

static Router take_router(Call *call) {
    Router r;
    r.experts = take_size(call);
    r.chosen = take_up_to(call, r.experts);
    r.normalize = take_flag(call);
    r.sigmoid = take_flag(call);
    r.groups = take_size(call);
    r.chosen_groups = take_up_to(call, r.groups);
    require(call, r.experts > 0, "there are no experts");
    require(call, r.groups > 0 && r.experts % r.groups == 0, "the experts don't make equal groups");
    require(call, r.sigmoid ? r.experts <= MAX_SIGMOID_EXPERTS : r.groups == 1, "that routing is not implemented");
    r.choice_bias = take_floats_or_none(call, 1, r.experts);
    r.scales = take_floats_or_none(call, 1, r.experts);
    return r;
}

FUNCTION(experts) {
    Core *core = take_core(call);
    Experts e;
    e.router = take_router(call);
    e.gate_up_format = take_format(call);
    e.down_format = take_format(call);
    e.width = take_size(call);
    e.mlp_width = take_size(call);
    e.gelu = take_flag(call);
    e.limit = take_float(call);
    e.alpha = take_float(call);
    e.gate_up = take_blocks(call, READ, e.gate_up_format, e.router.experts, 2 * e.mlp_width, e.width);
    e.down = take_blocks(call, READ, e.down_format, e.router.experts, e.width, e.mlp_width);
    e.gate_up_bias = take_floats_or_none(call, e.router.experts, 2 * e.mlp_width);
    e.down_bias = take_floats_or_none(call, e.router.experts, e.width);
    e.rows = take_size(call);
    e.x = take_floats(call, READ, e.rows, e.width);
    e.logits = take_floats(call, WRITE, e.rows, e.router.experts);
    e.out = take_floats(call, WRITE, e.rows, e.width);
    int failed = 0;
    COMPUTE(3.0 * e.rows * e.router.chosen * e.width * e.mlp_width, failed = core_experts(core, &e));
    if (failed) out_of_memory(call);
}

FUNCTION(route) {
    Core *core = take_core(call);
    const Router router = take_router(call);
    const int rows = take_size(call);
    float *logits = take_floats(call, WRITE, rows, router.experts);
    int32_t *choices = take_bytes(call, WRITE, sizeof *choices * rows * router.chosen);
    float *weights = take_floats(call, WRITE, rows, router.chosen);
    COMPUTE((double)rows * router.experts * router.chosen * ELEMENT_WORK,
            core_route(core, &router, logits, choices, weights, rows));
}

FUNCTION(stacked_linear) {
    Core *core = take_core(call);
    const Format format = take_format(call);
    const int count = take_size(call), rows = take_size(call), outputs = take_size(call), inputs = take_size(call);
    require(call, (int64_t)count * rows <= MAX_SIZE, "a number is out of range");
    const uint8_t *weights = take_blocks(call, READ, format, count, outputs, inputs);
    const float *x = take_floats(call, READ, (Py_ssize_t)count * rows, inputs);
    float *out = take_floats(call, WRITE, (Py_ssize_t)count * rows, outputs);
    int failed = 0;
    COMPUTE((double)count * rows * inputs * outputs,
            failed = core_stacked_linear(core, format, weights, x, out, count, rows, inputs, outputs));
    if (failed) out_of_memory(call);
}

FUNCTION(mix) {
    Core *core = take_core(call);
    const int rows = take_size(call), chosen = take_size(call), width = take_size(call);
    const float *outputs = take_floats(call, READ, (Py_ssize_t)rows * chosen, width);
    const float *weights = take_floats(call, READ, rows, chosen);
    float *out = take_floats(call, WRITE, rows, width);
    COMPUTE((double)rows * chosen * width, core_mix(core, outputs, weights, out, rows, chosen, width));
}

// After x and out come an update and its users for each term. One call serves all of a batch's adapters,
// because a call from Python costs about as much as a term's arithmetic. The blocks' contents are trusted:
// low_rank.py makes them, and ops.py checks them against the sizes here.
FUNCTION(low_rank) {
    Core *core = take_core(call);
    const int rows = take_size(call), outputs = take_size(call), inputs = take_size(call);
    const float *x = take_floats(call, READ, rows, inputs);
    float *out = take_floats(call, WRITE, rows, outputs);
    const int count = (int)call->left / 2;
    if (call->failed || !count) return;
    Term *terms = PyMem_Calloc(count, sizeof *terms);
    Py_buffer *views = PyMem_Calloc(2 * count, sizeof *views);
    int held = 0, failed = 0;
    double work = 0;
    if (!terms || !views) out_of_memory(call);
    while (!call->failed && held < 2 * count) {
        if (PyObject_GetBuffer(next_argument(call), &views[held], READ)) call->failed = 1;
        else held++;
    }
    for (int i = 0; i < count && !call->failed; i++) {
        terms[i] = (Term){views[2 * i].buf, views[2 * i + 1].buf};
        work += (double)terms[i].users->count * terms[i].update->rank * (inputs + outputs);
    }
    COMPUTE(work, failed = core_low_rank(core, x, out, terms, count));
    if (failed) out_of_memory(call);
    while (held) PyBuffer_Release(&views[--held]);
    PyMem_Free(views);
    PyMem_Free(terms);
}

// Spans and page numbers come from a peer. `listed` page numbers were given, for a pool of `pool` pages.
static void check_spans(Call *call, const Attention *a, int rows, int64_t listed, int64_t pool) {
    int64_t row = 0;
    for (const Span *span = a->spans; span < a->spans + a->span_count && !call->failed; span++) {
        const int64_t end = (int64_t)span->position + span->rows, pages = (end + PAGE_TOKENS - 1) / PAGE_TOKENS;
        require(call, span->first_row == row && span->rows > 0 && span->position >= 0 && end <= MAX_SIZE,
                "a span is malformed");
        require(call, span->first_page >= 0 && span->first_page + pages <= listed, "a span lists too few pages");
        if (call->failed) return;
        const int32_t *own = a->pages + span->first_page;
        int outside = 0;
        for (int64_t i = 0; i < pages; i++) outside |= (own[i] < 0) | (own[i] >= pool);
        require(call, !outside, "a span names a page outside the pool");
        row += span->rows;
    }
    require(call, row == rows, "the spans don't add up to the rows");
}

FUNCTION(attend) {
    Core *core = take_core(call);
    Attention a;
    const int rows = take_size(call);
    a.span_count = take_size(call);
    a.heads = take_size(call);
    a.kv_heads = take_size(call);
    a.head_dim = take_up_to(call, MAX_HEAD_DIM);
    a.window = take_up_to(call, INT32_MAX);
    a.scale = take_float(call);
    a.cap = take_float(call);
    a.keys_are_values = take_flag(call);
    a.borrows_kv = take_flag(call);
    a.half = take_flag(call);
    a.sinks = take_floats_or_none(call, 1, a.heads);
    require(call, a.head_dim && a.kv_heads && a.heads && a.heads % a.kv_heads == 0, "the heads are malformed");
    a.spans = take_bytes(call, READ, a.span_count * sizeof *a.spans);
    const Py_buffer *pages = take_view(call, READ), *cache = take_view(call, WRITE);
    a.qkv = take_floats(call, READ, rows, (Py_ssize_t)row_heads(&a) * a.head_dim);
    a.out = take_floats(call, WRITE, rows, (Py_ssize_t)a.heads * a.head_dim);
    if (call->failed) return;
    a.pages = pages->buf;
    a.cache = cache->buf;
    check_spans(call, &a, rows, pages->len / sizeof *a.pages, cache->len / core_page_bytes(&a));
    COMPUTE(core_attention_work(&a), core_attend(core, &a));
}

FUNCTION(quantize) {
    Core *core = take_core(call);
    const Format format = take_format(call);
    const int outputs = take_size(call), inputs = take_size(call);
    require(call, format == Q8 || format == Q4, "only q8 and q4 can be made");
    require(call, outputs % PANEL == 0 && inputs % GROUP == 0, "expected whole blocks");
    const float *weights = take_floats(call, READ, outputs, inputs);
    uint8_t *out = take_blocks(call, WRITE, format, 1, outputs, inputs);
    COMPUTE((double)outputs * inputs * ELEMENT_WORK,
            core_quantize(core, format, weights, out, outputs / PANEL, inputs / GROUP));
}

static PyObject *py_instruction_set(PyObject *module, PyObject *arguments) {
    int rank;
    if (!PyArg_ParseTuple(arguments, "i", &rank)) return NULL;
    return Py_BuildValue("z", core_instruction_set(rank));
}

static void close_core(PyObject *capsule) { core_close(PyCapsule_GetPointer(capsule, "core")); }

static PyObject *py_open(PyObject *module, PyObject *arguments) {
    const char *name;
    int threads;
    if (!PyArg_ParseTuple(arguments, "si", &name, &threads)) return NULL;
    Core *core = core_open(name, threads);
    if (!core) return PyErr_Format(PyExc_RuntimeError, "can't start %d threads of %s kernels", threads, name);
    return PyCapsule_New(core, "core", close_core);
}

#define METHOD(name) {#name, (PyCFunction)(void (*)(void))py_##name, METH_FASTCALL, NULL}
static PyMethodDef methods[] = {
    {"instruction_set", py_instruction_set, METH_VARARGS, NULL},
    {"open", py_open, METH_VARARGS, NULL},
    METHOD(set_table),
    METHOD(embed), METHOD(linear), METHOD(rms_norm), METHOD(gate), METHOD(soft_cap), METHOD(rotation), METHOD(rope),
    METHOD(stacked_linear), METHOD(delta_net), METHOD(sigmoid_gate),
    METHOD(experts), METHOD(route), METHOD(mix), METHOD(attend), METHOD(low_rank), METHOD(quantize),
    {NULL, NULL, 0, NULL},
};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_kernels", .m_size = -1, .m_methods = methods};

PyMODINIT_FUNC PyInit__kernels(void) { return PyModule_Create(&definition); }
