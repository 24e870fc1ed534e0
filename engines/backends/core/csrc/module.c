// The Python module. Tensors are taken by their data_ptr(), so nothing links against torch.
// Shapes are the caller's business: engines/backends/core/ops.py checks them.
#define Py_LIMITED_API 0x030B0000
#include <Python.h>

#include "core.h"

static PyObject *data_ptr;  // the method's name

static int tensor(PyObject *object, void **address) {
    *address = NULL;
    if (object == Py_None) return 1;
    PyObject *number = PyObject_CallMethodObjArgs(object, data_ptr, NULL);
    if (!number) return 0;
    *address = PyLong_AsVoidPtr(number);
    Py_DECREF(number);
    return !PyErr_Occurred();
}

static int handle(PyObject *object, Core **core) { return (*core = PyCapsule_GetPointer(object, "core")) != NULL; }
static void close_handle(PyObject *capsule) { core_close(PyCapsule_GetPointer(capsule, "core")); }

#define FUNCTION(name) static PyObject *py_##name(PyObject *module, PyObject *args)
#define PARSE(...) if (!PyArg_ParseTuple(args, __VA_ARGS__)) return NULL
#define WITHOUT_GIL(call) Py_BEGIN_ALLOW_THREADS call; Py_END_ALLOW_THREADS

FUNCTION(instruction_set) {
    int rank;
    PARSE("i", &rank);
    return Py_BuildValue("z", core_instruction_set(rank));
}

FUNCTION(open) {
    const char *name;
    int threads;
    PARSE("si", &name, &threads);
    Core *core = core_open(name, threads);
    if (!core) return PyErr_Format(PyExc_RuntimeError, "can't start %d threads of %s kernels", threads, name);
    return PyCapsule_New(core, "core", close_handle);
}

FUNCTION(linear) {
    Core *core;
    void *weights, *x, *add, *out;
    int format, rows, inputs, outputs, failed;
    PARSE("O&iO&O&O&O&iii", handle, &core, &format, tensor, &weights, tensor, &x, tensor, &add, tensor, &out,
          &rows, &inputs, &outputs);
    WITHOUT_GIL(failed = core_linear(core, format, weights, x, add, out, rows, inputs, outputs));
    if (failed) return PyErr_NoMemory();
    Py_RETURN_NONE;
}

FUNCTION(rms_norm) {
    Core *core;
    void *x, *weight, *out;
    int rows, row_width, pieces, width;
    float epsilon;
    PARSE("O&O&O&O&iiiif", handle, &core, tensor, &x, tensor, &weight, tensor, &out, &rows, &row_width, &pieces,
          &width, &epsilon);
    WITHOUT_GIL(core_rms_norm(core, x, weight, out, rows, row_width, pieces, width, epsilon));
    Py_RETURN_NONE;
}

FUNCTION(gate) {
    Core *core;
    void *x, *out;
    int rows, width, gelu;
    PARSE("O&O&O&iii", handle, &core, tensor, &x, tensor, &out, &rows, &width, &gelu);
    WITHOUT_GIL(core_gate(core, x, out, rows, width, gelu));
    Py_RETURN_NONE;
}

FUNCTION(soft_cap) {
    Core *core;
    void *x;
    int rows, width;
    float cap;
    PARSE("O&O&iif", handle, &core, tensor, &x, &rows, &width, &cap);
    WITHOUT_GIL(core_soft_cap(core, x, rows, width, cap));
    Py_RETURN_NONE;
}

FUNCTION(rotation) {
    void *positions, *frequencies, *out;
    int rows, pairs;
    float scale;
    PARSE("O&O&O&iif", tensor, &positions, tensor, &frequencies, tensor, &out, &rows, &pairs, &scale);
    WITHOUT_GIL(core_rotation(positions, frequencies, out, rows, pairs, scale));
    Py_RETURN_NONE;
}

FUNCTION(rope) {
    Core *core;
    void *x, *rotation;
    int rows, width, heads, head_dim, pairs;
    PARSE("O&O&O&iiiii", handle, &core, tensor, &x, tensor, &rotation, &rows, &width, &heads, &head_dim, &pairs);
    WITHOUT_GIL(core_rope(core, x, rotation, rows, width, heads, head_dim, pairs));
    Py_RETURN_NONE;
}

FUNCTION(experts) {
    Core *core;
    void *gate_up, *down, *x, *logits, *out;
    int gate_up_format, down_format, failed;
    Experts e;
    PARSE("O&O&O&O&O&O&iiiiiiii", handle, &core, tensor, &gate_up, tensor, &down, tensor, &x, tensor, &logits, tensor,
          &out, &gate_up_format, &down_format, &e.rows, &e.width, &e.mlp_width, &e.experts, &e.chosen, &e.normalize);
    e.gate_up = gate_up, e.down = down, e.x = x, e.logits = logits, e.out = out;
    e.gate_up_format = gate_up_format, e.down_format = down_format;
    WITHOUT_GIL(failed = core_experts(core, &e));
    if (failed) return PyErr_NoMemory();
    Py_RETURN_NONE;
}

FUNCTION(route) {
    Core *core;
    void *logits, *choices, *weights;
    int rows, experts, chosen, normalize;
    PARSE("O&O&O&O&iiii", handle, &core, tensor, &logits, tensor, &choices, tensor, &weights, &rows, &experts, &chosen,
          &normalize);
    WITHOUT_GIL(core_route(core, logits, choices, weights, rows, experts, chosen, normalize));
    Py_RETURN_NONE;
}

FUNCTION(mix) {
    Core *core;
    void *outputs, *weights, *out;
    int rows, chosen, width;
    PARSE("O&O&O&O&iii", handle, &core, tensor, &outputs, tensor, &weights, tensor, &out, &rows, &chosen, &width);
    WITHOUT_GIL(core_mix(core, outputs, weights, out, rows, chosen, width));
    Py_RETURN_NONE;
}

// (core, x, out, then an update and its users for each term). One call serves all of a batch's
// adapters, because a call from Python costs about as much as a term's arithmetic.
FUNCTION(low_rank) {
    enum { FIXED = 3 };
    Core *core;
    void *x, *out, *update, *users;
    const int count = (int)(PyTuple_Size(args) - FIXED) / 2;
    if (count < 1) return PyErr_Format(PyExc_TypeError, "low_rank takes at least one term");
    Term *terms = PyMem_Calloc(count, sizeof *terms);
    if (!terms) return PyErr_NoMemory();
    int failed = 0, parsed = handle(PyTuple_GetItem(args, 0), &core) && tensor(PyTuple_GetItem(args, 1), &x) &&
                             tensor(PyTuple_GetItem(args, 2), &out);
    for (int i = 0; parsed && i < count; i++) {
        parsed = tensor(PyTuple_GetItem(args, FIXED + 2 * i), &update) &&
                 tensor(PyTuple_GetItem(args, FIXED + 2 * i + 1), &users);
        if (parsed) terms[i] = (Term){update, users};
    }
    if (parsed) {
        WITHOUT_GIL(failed = core_low_rank(core, x, out, terms, count));
    }
    PyMem_Free(terms);
    if (failed) return PyErr_NoMemory();
    if (!parsed) return NULL;
    Py_RETURN_NONE;
}

FUNCTION(attend) {
    Core *core;
    void *qkv, *spans, *pages, *out;
    Attention a;
    PARSE("O&O&O&O&O&O&iiiiiiff", handle, &core, tensor, &qkv, tensor, &a.cache, tensor, &spans, tensor, &pages,
          tensor, &out, &a.span_count, &a.heads, &a.kv_heads, &a.head_dim, &a.half, &a.window, &a.scale, &a.cap);
    a.qkv = qkv, a.spans = spans, a.pages = pages, a.out = out;
    WITHOUT_GIL(core_attend(core, &a));
    Py_RETURN_NONE;
}

FUNCTION(quantize) {
    Core *core;
    void *weights, *out;
    int format, panels, groups;
    PARSE("O&iO&O&ii", handle, &core, &format, tensor, &weights, tensor, &out, &panels, &groups);
    WITHOUT_GIL(core_quantize(core, format, weights, out, panels, groups));
    Py_RETURN_NONE;
}

#define METHOD(name) {#name, py_##name, METH_VARARGS, NULL}
static PyMethodDef methods[] = {
    METHOD(instruction_set), METHOD(open), METHOD(linear), METHOD(rms_norm), METHOD(gate), METHOD(soft_cap),
    METHOD(rotation), METHOD(rope), METHOD(experts), METHOD(route), METHOD(mix), METHOD(attend),
    METHOD(low_rank), METHOD(quantize), {NULL, NULL, 0, NULL},
};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_kernels", .m_size = -1, .m_methods = methods};

PyMODINIT_FUNC PyInit__kernels(void) {
    data_ptr = PyUnicode_InternFromString("data_ptr");
    return data_ptr ? PyModule_Create(&definition) : NULL;
}
