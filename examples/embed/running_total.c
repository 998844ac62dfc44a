/* A C extension that takes NumPy, torch and JAX arrays alike, and answers in the caller's type. */
#include <dlbridge.h>

static const DLBridgeAPI *dlbridge;

static PyObject *running_total(PyObject *module, PyObject *array) {
  DLBridgeView in = {0}, out = {0};
  const DLTensor *x = &in.tensor;
  PyObject *result = NULL;

  if (dlbridge->acquire(array, DLBRIDGE_COMPACT | DLBRIDGE_ALLOW_COPY, NULL, &in) < 0) goto done;
  if (x->device.device_type != kDLCPU || x->ndim != 1 || x->dtype.code != kDLFloat || x->dtype.bits != 32 ||
      x->dtype.lanes != 1) {
    PyErr_Format(PyExc_TypeError, "expected a float32 vector on the CPU, got %R", in.handle);
    goto done;
  }
  if (dlbridge->allocate(&in, x->dtype, x->ndim, x->shape, &out) < 0) goto done;

  Py_BEGIN_ALLOW_THREADS
  const float *values = x->data;
  float *totals = out.tensor.data;
  double total = 0;
  for (int64_t i = 0; i < x->shape[0]; i++) totals[i] = (float)(total += values[i]);
  Py_END_ALLOW_THREADS

  result = dlbridge->as_array(&out, array);
done:
  dlbridge->release(&in);
  dlbridge->release(&out);
  return result;
}

static PyMethodDef methods[] = {
    {"running_total", running_total, METH_O, "The cumulative sum of a float32 vector."},
    {NULL},
};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "running_total", NULL, -1, methods};

PyMODINIT_FUNC PyInit_running_total(void) {
  dlbridge = dlbridge_import();
  return dlbridge ? PyModule_Create(&definition) : NULL;
}
